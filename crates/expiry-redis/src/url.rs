//! Parses a URL into a [`Builder`]. No error quotes the location, because a mistyped one may contain a password.

use expiry_core::backend::{Location, Login, StoreUrl, decode_url_part, parse_host_list};
use expiry_core::{Error, Result};
use redis::sentinel::{SentinelClientBuilder, SentinelServerType};
use redis::{Client, ConnectionAddr, IntoConnectionInfo, RedisConnectionInfo};

use crate::builder::Builder;
use crate::options::Options;
use crate::server::tls::Tls;

const REDIS_PORT: u16 = 6379;
const SENTINEL_PORT: u16 = 26379;

pub fn parse(mut url: StoreUrl) -> Result<Builder> {
    let scheme = url.scheme().to_owned();
    let (transport, deployment) = match scheme.as_str() {
        "unix" => ("redis", "unix"),
        _ => scheme.split_once('+').unwrap_or((&scheme, "standalone")),
    };
    let create_scheme_error = || {
        Error::invalid_input(format_args!(
            "unknown scheme {scheme}://; expected redis, redis+unix, redis+cluster or redis+sentinel, or rediss for TLS"
        ))
    };
    let tls = match transport {
        "redis" | "valkey" => None,
        "rediss" | "valkeys" if deployment != "unix" => Some(Tls::take_from(&mut url)?),
        _ => return Err(create_scheme_error()),
    };
    let common = url.take_common()?;
    let options = Options {
        wake: url.take("wake")?.unwrap_or_default(),
        poll_interval: url.take_duration("poll")?,
        shards: url.take("shards")?,
        wait_for_replicas: url.take("wait_replicas")?,
        wait_for_aof: url.take("wait_aof")?.unwrap_or_default(),
        allow_data_loss: url.take("allow_data_loss")?.unwrap_or_default(),
    };
    // This configures the application's own client. The queue's connections always use RESP3.
    url.take_with("protocol", |name| ["2", "3", "resp2", "resp3"].contains(&name).ok_or("expected resp2 or resp3"))?;
    let mut sentinel_login = Credentials::default();
    if deployment == "sentinel" {
        sentinel_login =
            Credentials { username: url.take("sentinel_username")?, password: url.take("sentinel_password")? };
    }
    let socket_client = (deployment == "unix").then(|| parse_socket_url(&mut url)).transpose()?;
    url.reject_unknown_options()?;

    let parse_location = || Endpoints::parse(url.location(), tls);
    let mut builder = match deployment {
        _ if let Some(client) = socket_client => Ok(Builder::new(client)),
        "standalone" => parse_location()?.to_standalone_builder(),
        "cluster" => parse_location()?.create_clients().map(Builder::cluster),
        "sentinel" => parse_location()?.to_sentinel_builder(sentinel_login),
        _ => Err(create_scheme_error()),
    }?;
    (builder.common, builder.options) = (common, options);
    Ok(builder)
}

/// `[[[user]:]password@][localhost]/path?db=&user=&pass=`
fn parse_socket_url(url: &mut StoreUrl) -> Result<Client> {
    let (database_index, username, password) = (url.take::<u32>("db")?, url.take("user")?, url.take("pass")?);
    let (login, location) = match url.location().split_once('@') {
        Some(parts) if !url.location().starts_with('/') => parts,
        _ => ("", url.location()),
    };
    let path = decode_url_part(location.strip_prefix("localhost").unwrap_or(location))?;
    if !path.starts_with('/') {
        return Err(create_url_error("expected an absolute path, as in redis+unix:///run/redis.sock"));
    }
    let login = Credentials::from_login(Login::parse(login)?);
    let login = Credentials { username: username.or(login.username), password: password.or(login.password) };
    let settings = login.to_settings(database_index.unwrap_or_default().into());
    let info = ConnectionAddr::Unix(path.into()).into_connection_info().map_err(create_url_error)?;
    Client::open(info.set_redis_settings(settings)).map_err(create_url_error)
}

#[derive(Default)]
struct Credentials {
    username: Option<String>,
    password: Option<String>,
}

impl Credentials {
    /// As for `redis-cli`, a login without a colon is the password.
    fn from_login(Login { user, password }: Login) -> Self {
        let (username, password) = match password {
            Some(password) => ((!user.is_empty()).then_some(user), password),
            None => (None, user),
        };
        // The client logs in only if there is a password, and a user who needs none accepts any.
        Self { password: (username.is_some() || !password.is_empty()).then_some(password), username }
    }

    fn to_settings(&self, database_index: i64) -> RedisConnectionInfo {
        let mut settings = RedisConnectionInfo::default().set_db(database_index);
        if let Some(username) = &self.username {
            settings = settings.set_username(username).set_password("");
        }
        if let Some(password) = &self.password {
            settings = settings.set_password(password);
        }
        settings
    }
}

/// `[[user]:password@]host[:port][,host[:port]…][/path]`
struct Endpoints<'a> {
    login: Credentials,
    hosts: &'a str,
    path: &'a str,
    tls: Option<Tls>,
}

impl<'a> Endpoints<'a> {
    fn parse(location: &'a str, tls: Option<Tls>) -> Result<Self> {
        if location.ends_with("#insecure") {
            return Err(create_url_error(
                "#insecure is not supported; name the server's certificate authority in `tls_ca`",
            ));
        }
        let Location { login, hosts, path } = Location::parse(location)?;
        Ok(Self { login: Credentials::from_login(login.unwrap_or_default()), hosts, path, tls })
    }

    fn to_standalone_builder(&self) -> Result<Builder> {
        let [client] = <[Client; 1]>::try_from(self.create_clients()?)
            .map_err(|_| create_url_error("it has several hosts, which need redis+cluster:// or redis+sentinel://"))?;
        Ok(Builder::new(client))
    }

    fn create_clients(&self) -> Result<Vec<Client>> {
        let settings = self.login.to_settings(parse_database_index(self.path)?);
        let create_client = |address: ConnectionAddr| {
            let info = address.into_connection_info()?.set_redis_settings(settings.clone());
            match &self.tls {
                Some(tls) => tls.create_client(info),
                None => Client::open(info),
            }
        };
        self.parse_addresses(REDIS_PORT)?
            .into_iter()
            .map(|address| create_client(address).map_err(create_url_error))
            .collect()
    }

    fn to_sentinel_builder(&self, sentinel_login: Credentials) -> Result<Builder> {
        let (master, path) = self.path.split_once('/').unwrap_or((self.path, ""));
        let sentinels = self.parse_addresses(SENTINEL_PORT)?;
        if master.is_empty() {
            return Err(create_url_error("it must name the master, as in redis+sentinel://host:26379/mymaster"));
        }
        let mut builder = SentinelClientBuilder::new(sentinels, master, SentinelServerType::Master)
            .map_err(create_url_error)?
            .set_client_to_redis_db(parse_database_index(path)?);
        if let Some(username) = &self.login.username {
            builder = builder.set_client_to_redis_username(username);
        }
        if let Some(password) = &self.login.password {
            builder = builder.set_client_to_redis_password(password);
        }
        if let Some(username) = sentinel_login.username {
            builder = builder.set_client_to_sentinel_username(username);
        }
        if let Some(password) = sentinel_login.password {
            builder = builder.set_client_to_sentinel_password(password);
        }
        if let Some(tls) = &self.tls {
            builder = tls.configure_sentinel(builder);
        }
        builder.build().map(Builder::sentinel).map_err(create_url_error)
    }

    fn parse_addresses(&self, default_port: u16) -> Result<Vec<ConnectionAddr>> {
        let hosts = parse_host_list(self.hosts, default_port)
            .ok_or_else(|| create_url_error("expected a host and a port, as in redis://:password@localhost:6379/0"))?;
        let create_address = |(host, port): (&str, u16)| {
            let host = host.trim_matches(['[', ']']).to_owned();
            match self.tls {
                Some(_) => ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None },
                None => ConnectionAddr::Tcp(host, port),
            }
        };
        Ok(hosts.into_iter().map(create_address).collect())
    }
}

fn parse_database_index(path: &str) -> Result<i64> {
    match path {
        "" => Ok(0),
        _ => path
            .parse::<u32>()
            .map(i64::from)
            .map_err(|_| create_url_error("its path must end with a database number, if any")),
    }
}

fn create_url_error(problem: impl std::fmt::Display) -> Error {
    Error::invalid_input(format_args!("the Redis URL is invalid: {problem}"))
}
