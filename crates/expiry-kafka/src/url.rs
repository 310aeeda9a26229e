//! `kafka://[user:password@]host[:port][,host[:port]…]?option=value&…`

use expiry_core::backend::{Location, Login, StoreUrl, parse_host_list};
use expiry_core::{Error, Result};
use rdkafka::ClientConfig;

use crate::client::is_reserved;
use crate::{Builder, KafkaScheduler};

const MECHANISMS: [&str; 3] = ["SCRAM-SHA-512", "SCRAM-SHA-256", "PLAIN"];

impl Builder {
    /// The builder that a `kafka://` URL describes.
    pub fn from_url(mut url: StoreUrl) -> Result<Self> {
        let mut builder = KafkaScheduler::builder(ClientConfig::new());
        builder.common = url.take_common()?;
        builder.topics.partitions = url.take("partitions")?;
        builder.topics.replication = url.take("replication")?;
        builder.topics.prefix = url.take("prefix")?.unwrap_or(builder.topics.prefix);
        let (tls, ca, sasl) = (url.take("tls")?, url.take::<String>("tls_ca")?, url.take::<String>("sasl")?);
        let extras = url.take_prefixed("rdkafka.");
        url.reject_unknown_options()?;

        let config = &mut builder.config;
        let Location { login, hosts, path } = Location::parse(url.location())?;
        // The error does not quote the text, which may be a mistyped login.
        let brokers = parse_host_list(hosts, 9092).filter(|_| path.is_empty()).ok_or_else(|| {
            create_url_error("expected brokers and no path, as in kafka://host:9092,other:9092?queue=orders")
        })?;
        let addresses = Vec::from_iter(brokers.iter().map(|(host, port)| format!("{host}:{port}")));
        config.set("bootstrap.servers", addresses.join(","));
        let tls = tls.unwrap_or(ca.is_some());
        if let Some(ca) = ca {
            if extras.iter().any(|(name, value)| name == "enable.ssl.certificate.verification" && value != "true") {
                return Err(create_url_error(
                    "`tls_ca` is always verified; remove rdkafka.enable.ssl.certificate.verification",
                ));
            }
            config.set(
                "ssl.ca.location",
                if tls { ca } else { return Err(create_url_error("`tls_ca` needs `tls=true`")) },
            );
        }
        match (&login, sasl) {
            (Some(login), sasl) => set_login(config, login, sasl.as_deref().unwrap_or(MECHANISMS[0]))?,
            (None, Some(_)) => {
                return Err(create_url_error("`sasl` needs a login, as in kafka://user:password@host:9092"));
            }
            (None, None) => {}
        }
        match (login.is_some(), tls) {
            (true, true) => config.set("security.protocol", "sasl_ssl"),
            (true, false) => config.set("security.protocol", "sasl_plaintext"),
            (false, true) => config.set("security.protocol", "ssl"),
            (false, false) => config,
        };
        for (name, value) in extras {
            if is_reserved(&name) {
                return Err(create_url_error(format_args!(
                    "rdkafka.{name} cannot be set, because the guarantees depend on it"
                )));
            }
            // librdkafka would apply this alias and `bootstrap.servers` in an arbitrary order.
            if config.get(&name).is_some() || name == "metadata.broker.list" {
                return Err(create_url_error(format_args!("rdkafka.{name} is already set by the rest of the URL")));
            }
            config.set(name, value);
        }
        Ok(builder)
    }
}

fn set_login(config: &mut ClientConfig, login: &Login, mechanism: &str) -> Result<()> {
    let mechanism = MECHANISMS.into_iter().find(|known| known.eq_ignore_ascii_case(mechanism));
    let mechanism =
        mechanism.ok_or_else(|| create_url_error("`sasl` must be scram-sha-512, scram-sha-256 or plain"))?;
    let password = login.password.as_ref().ok_or_else(|| create_url_error("the login must be user:password"))?;
    config.set("sasl.username", &login.user).set("sasl.password", password).set("sasl.mechanisms", mechanism);
    Ok(())
}

fn create_url_error(problem: impl std::fmt::Display) -> Error {
    Error::invalid_input(format_args!("invalid kafka URL: {problem}"))
}
