//! `cargo xtask services`: the servers that all tests share.

mod compose;
mod native;

use std::env;

use anyhow::{Context, Result, ensure};
use clap::{Subcommand, ValueEnum};
use xtask::{Kind, Server, url_variable};

#[derive(Subcommand)]
pub enum Action {
    /// Start servers, installing them first if necessary, and print their exports
    Up(Selection),
    /// Stop the servers that `up` started and delete their data
    Down(Selection),
    /// Print `export EXPIRY_TEST_<NAME>_URL=…` for each running server
    Env(Selection),
    /// Run one server in the foreground until `down`
    #[command(hide = true)]
    Serve { service: Service },
}

#[derive(clap::Args)]
pub struct Selection {
    /// Which servers [default: all]
    #[arg(ignore_case = true, value_name = "NAME")]
    services: Vec<Service>,
}

impl Selection {
    fn services(&self) -> &[Service] {
        if self.services.is_empty() { &Service::ALL } else { &self.services }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Service {
    Postgres,
    Mysql,
    Redis,
    Kafka,
    Rocketmq,
}

impl Service {
    pub const ALL: [Self; 5] = [Self::Postgres, Self::Mysql, Self::Redis, Self::Kafka, Self::Rocketmq];

    pub fn name(&self) -> String {
        self.to_possible_value().expect("no variant is skipped").get_name().to_owned()
    }

    fn kind(&self) -> Kind {
        match self {
            Self::Postgres => Kind::Postgres,
            Self::Mysql => Kind::MySql,
            Self::Redis => Kind::Redis,
            Self::Kafka => Kind::Kafka,
            Self::Rocketmq => Kind::RocketMq,
        }
    }

    fn variable(&self) -> String {
        url_variable(&self.name())
    }

    /// The URL from the environment, or else of a server that `up` started.
    fn find_running_url(self) -> Result<Option<String>> {
        // An export from an earlier `up` outlives `down`, and must not be mistaken for an external server.
        let is_external = |url: &String| {
            !url.is_empty() && url != compose::get_published_url(self) && !native::was_last_url(self, url)
        };
        match env::var(self.variable()).ok().filter(is_external).or_else(|| native::find_url(self)) {
            None if compose::is_available() => compose::find_url(self),
            url => Ok(url),
        }
    }

    fn start_server(self, without_docker: impl FnOnce() -> Result<String>) -> Result<String> {
        eprintln!("starting {}", self.name());
        if compose::is_available() {
            return compose::start_service(self);
        }
        without_docker().with_context(|| {
            let (name, variable) = (self.name(), self.variable());
            format!("cannot start {name} (a Docker engine, or a server named in {variable}, would also work)")
        })
    }

    fn stop_server(self) -> Result<()> {
        native::stop_service(self)?;
        if compose::is_available() { compose::stop_service(self) } else { Ok(()) }
    }
}

pub fn run(action: Action) -> Result<()> {
    match action {
        Action::Up(selection) => selection.services().iter().try_for_each(|&service| {
            let url = service
                .find_running_url()?
                .map_or_else(|| service.start_server(|| native::start_service(service)), Ok)?;
            print_export(service, &url);
            Ok(())
        }),
        Action::Down(selection) => selection.services().iter().try_for_each(|service| service.stop_server()),
        Action::Env(selection) => selection.services().iter().try_for_each(|&service| {
            let advice = format!("{0} is not running; start it with `cargo xtask services up {0}`", service.name());
            match service.find_running_url()? {
                Some(url) => print_export(service, &url),
                None => {
                    ensure!(selection.services.is_empty(), advice);
                    eprintln!("{advice}");
                }
            }
            Ok(())
        }),
        Action::Serve { service } => native::run_service(service),
    }
}

fn print_export(service: Service, url: &str) {
    println!("export {}='{}'", service.variable(), url.replace('\'', r"'\''"));
}

/// The servers of one command. Dropping this stops those that it started, and leaves the others running.
#[derive(Default)]
pub struct TestServers {
    urls: Vec<(Service, String)>,
    containers: Vec<Service>,
    processes: Vec<Server>,
}

impl TestServers {
    pub fn start_missing(services: &[Service]) -> Result<Self> {
        let mut servers = Self::default();
        for &service in services {
            let url = match service.find_running_url()? {
                Some(url) => url,
                None => {
                    servers.containers.extend(compose::is_available().then_some(service));
                    service.start_server(|| servers.start_process(service))?
                }
            };
            servers.urls.push((service, url));
        }
        Ok(servers)
    }

    fn start_process(&mut self, service: Service) -> Result<String> {
        let server = Server::start(service.kind())?;
        let url = server.url();
        self.processes.push(server);
        Ok(url)
    }

    pub fn variables(&self) -> impl Iterator<Item = (String, &str)> {
        self.urls.iter().map(|(service, url)| (service.variable(), &**url))
    }
}

impl Drop for TestServers {
    fn drop(&mut self) {
        for &service in &self.containers {
            if let Err(error) = compose::stop_service(service) {
                eprintln!("cannot stop {}: {error:#}", service.name());
            }
        }
    }
}
