//! Options, from code or from a URL.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use expiry_core::backend::{
    CallDeadline, CommonOptions, Location, Login, QueueHandle, StoreUrl, check_queue_name, parse_duration,
    parse_host_list,
};
use expiry_core::{Error, Result, common_option_setters};

use crate::backend::{OpenQueue, build_capabilities};
use crate::delay_policy::DelayPolicy;
use crate::queue::ConnectionContext;
use crate::remoting::{Cluster, Connector, Credentials, Tls, TlsOptions};
use crate::{DelayMode, RocketMqScheduler};

const NAME_SERVER_PORT: u16 = 9876;

/// The options of a [`RocketMqScheduler`]. They are checked by [`connect`](Self::connect).
#[derive(Clone)]
#[must_use]
pub struct Builder {
    name_servers: Vec<String>,
    common: CommonOptions,
    group: String,
    cluster: Option<String>,
    delay_policy: DelayPolicy,
    hold: usize,
    login: Option<Credentials>,
    tls: Option<TlsOptions>,
}

impl RocketMqScheduler {
    /// Starts from the name servers' addresses, each `host`, `host:port` or a list with `;` or `,` between them.
    pub fn builder(name_servers: impl IntoIterator<Item = impl Into<String>>) -> Builder {
        Builder::new(name_servers.into_iter().map(Into::into).collect())
    }
}

impl Builder {
    fn new(name_servers: Vec<String>) -> Self {
        Self {
            name_servers,
            common: CommonOptions::default(),
            group: "expiry".to_owned(),
            cluster: None,
            delay_policy: DelayPolicy {
                mode: DelayMode::Timer,
                lead: Duration::from_secs(2),
                max_delay: Duration::MAX,
            },
            hold: 20_000,
            login: None,
            tls: None,
        }
    }

    /// Reads `rocketmq://[ACCESS_KEY:SECRET_KEY@]HOST[:PORT][,HOST…][?OPTIONS]`. Options are named as the methods.
    pub fn from_url(mut url: StoreUrl) -> Result<Self> {
        if url.scheme() != "rocketmq" {
            return Err(Error::invalid_input("a RocketMQ URL begins with rocketmq://"));
        }
        let Location { login, hosts, path } = Location::parse(url.location())?;
        if !path.is_empty() {
            return Err(build_address_error());
        }
        let mut this = Self::new(vec![hosts.to_owned()]);
        this.common = url.take_common()?;
        this.group = url.take("group")?.unwrap_or(this.group);
        this.cluster = url.take("cluster")?;
        this.delay_policy.mode = url.take("delay")?.unwrap_or_default();
        this.delay_policy.lead = url.take_duration("lead")?.unwrap_or(this.delay_policy.lead);
        this.delay_policy.max_delay =
            url.take_with("max_delay", parse_duration)?.unwrap_or(this.delay_policy.max_delay);
        this.hold = url.take("hold")?.unwrap_or(this.hold);
        let (tls, ca, server_name) = (url.take("tls")?, url.take("tls_ca")?, url.take("tls_server_name")?);
        url.reject_unknown_options()?;

        let has_tls_options = ca.is_some() || server_name.is_some();
        if tls == Some(false) && has_tls_options {
            return Err(Error::invalid_input(
                "the RocketMQ URL has TLS options and tls=false; remove one or the other",
            ));
        }
        this.tls = tls.unwrap_or(has_tls_options).then_some(TlsOptions { ca, server_name });
        this.login = login.map(convert_login).transpose()?;
        Ok(this)
    }

    common_option_setters!();

    /// The consumer group, `expiry` by default. Each group gets every timer, and its workers share them.
    pub fn group(mut self, name: impl Into<String>) -> Self {
        self.group = name.into();
        self
    }

    /// The cluster in which missing topics are created. Needed only where the name servers know several.
    pub fn cluster(mut self, name: impl Into<String>) -> Self {
        self.cluster = Some(name.into());
        self
    }

    /// Timer messages, the default, or the delay levels.
    pub fn delay(mut self, mode: DelayMode) -> Self {
        self.delay_policy.mode = mode;
        self
    }

    /// How long before its deadline the broker is asked to deliver a timer: 2 s by default, a minute at most.
    ///
    /// Below the broker's precision, timers run late. A longer lead makes a worker prefetch more of them.
    pub fn lead(mut self, lead: Duration) -> Self {
        self.delay_policy.lead = lead;
        self
    }

    /// The broker's `timerMaxDelaySec`, for a login that may not read it. At least 3 s.
    pub fn max_delay(mut self, max_delay: Duration) -> Self {
        self.delay_policy.max_delay = max_delay;
        self
    }

    /// The maximum number of timers that a worker prefetches, 20,000 by default. The rest wait on the broker.
    pub fn hold(mut self, timers: usize) -> Self {
        self.hold = timers;
        self
    }

    /// Signs every call as this ACL user.
    pub fn login(mut self, access_key: &str, secret_key: &str) -> Self {
        self.login = Some(Credentials::new(access_key, secret_key));
        self
    }

    /// Uses TLS to name servers and brokers, trusting the system's authorities. Needs the `tls` feature.
    pub fn tls(mut self) -> Self {
        self.tls.get_or_insert_default();
        self
    }

    /// Uses [TLS](Self::tls), trusting only the authorities in this PEM file.
    pub fn tls_ca(mut self, path: impl Into<PathBuf>) -> Self {
        self.tls.get_or_insert_default().ca = Some(path.into());
        self
    }

    /// Uses [TLS](Self::tls), and expects this name in every certificate: brokers usually announce an IP address.
    pub fn tls_server_name(mut self, name: impl Into<String>) -> Self {
        self.tls.get_or_insert_default().server_name = Some(name.into());
        self
    }

    /// Connects, and creates the queue's topic if it is missing and [`create`](Self::create) allows it.
    ///
    /// # Errors
    /// [`Unsupported`](expiry_core::ErrorKind::Unsupported) if the broker is older than 5.3.0, has its timer wheel
    /// disabled, or is a proxy.
    pub async fn connect(self) -> Result<RocketMqScheduler> {
        let context = self.build_context()?;
        let queue =
            OpenQueue::open(&context, &self.common.queue, CallDeadline::from_timeout(self.common.timeout)).await?;
        QueueHandle::open(context, queue, self.common).await.map(RocketMqScheduler)
    }

    /// Validates every option, and contacts no server.
    pub(crate) fn build_context(&self) -> Result<ConnectionContext> {
        self.common.check_limits()?;
        let check_option = |is_valid: bool, name: &str, expected: &str, actual: &dyn fmt::Debug| match is_valid {
            true => Ok(()),
            false => Err(Error::invalid_input(format_args!("`{name}` must be {expected}, got {actual:?}"))),
        };
        let DelayPolicy { lead, max_delay, .. } = self.delay_policy;
        // The group's text is not shown, because it comes from the URL.
        if check_queue_name(&self.group).is_err() {
            return Err(Error::invalid_input("`group` must be 1 to 64 letters, digits, `_` and `-`"));
        }
        let is_lead_valid = (Duration::from_millis(1)..=Duration::from_mins(1)).contains(&lead);
        check_option(is_lead_valid, "lead", "from 1 ms to 1 minute", &lead)?;
        check_option(max_delay >= Duration::from_secs(3), "max_delay", "at least 3 s", &max_delay)?;
        check_option(self.hold > 0, "hold", "at least 1", &self.hold)?;
        let attainable = build_capabilities(true);
        if let Some(missing) = self.common.required_capabilities.iter().find(|&&flag| !attainable.contains(flag)) {
            return Err(Error::unsupported(format_args!(
                "the `require` option requires {missing}, which RocketMQ lacks; use another backend"
            )));
        }

        // RocketMQ's own clients separate addresses with `;`.
        let host_list = self.name_servers.join(",").replace(';', ",");
        let hosts = parse_host_list(&host_list, NAME_SERVER_PORT).ok_or_else(build_address_error)?;
        let addresses: Vec<_> = hosts.iter().map(|(host, port)| format!("{host}:{port}")).collect();
        let tls = self.tls.as_ref().map(Tls::new).transpose()?;
        let connector = Connector { login: self.login.clone(), tls, timeout: self.common.timeout };
        let cluster = Arc::new(Cluster::new(&addresses, self.cluster.clone(), connector));
        Ok(ConnectionContext {
            cluster,
            group: self.group.clone(),
            delay_policy: self.delay_policy,
            hold: self.hold,
            create: self.common.create,
        })
    }
}

fn convert_login(Login { user, password }: Login) -> Result<Credentials> {
    match password {
        Some(password) if !user.is_empty() && !password.is_empty() => Ok(Credentials::new(&user, &password)),
        _ => Err(Error::invalid_input("the login in a RocketMQ URL must be ACCESS_KEY:SECRET_KEY@")),
    }
}

/// The address is not shown: in a mistyped URL it can be part of the secret.
fn build_address_error() -> Error {
    Error::invalid_input("invalid name server address; expected rocketmq://HOST:PORT, with `,` between several")
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("queue", &self.common.queue).field("group", &self.group).finish_non_exhaustive()
    }
}
