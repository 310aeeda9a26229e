//! One real server with its own ports and data.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use rustix::process::Signal;
use tempfile::TempDir;

use super::definitions::{Kind, ServerConfig};
use super::install::{create_cache_subdirectory, write_file};
use super::ports::Ports;
use super::process::Process;

/// Long, because a loaded machine may start several JVMs at once.
const START_TIMEOUT: Duration = Duration::from_mins(3);

/// The settings of a [`Server`] that has not started yet.
///
/// In settings, files and Java options, `{dir}` stands for the server's directory, `{port}` for its port, and
/// `{port-2}`, `{port-1}`, `{port+1}` and `{port+2}` for the neighbouring ports, which are reserved with it.
#[derive(Clone, Debug)]
#[must_use]
pub struct ServerBuilder {
    kind: Kind,
    settings: Vec<(String, String)>,
    files: Vec<(String, String)>,
    java_options: Vec<String>,
    tls: bool,
}

impl ServerBuilder {
    /// Adds or replaces a setting, named as in the server's own configuration file.
    pub fn set(mut self, name: &str, value: impl ToString) -> Self {
        self.settings.push((name.to_owned(), value.to_string()));
        self
    }

    /// Writes a file at `path` inside the server's directory before the first start.
    pub fn file(mut self, path: &str, contents: impl Into<String>) -> Self {
        self.files.push((path.to_owned(), contents.into()));
        self
    }

    /// Passes an option to the JVM of a Kafka or RocketMQ server.
    pub fn java_option(mut self, option: impl Into<String>) -> Self {
        self.java_options.push(option.into());
        self
    }

    /// Serves TLS on the server's port, from PEM text. Redis and Kafka then accept nothing else there.
    pub fn tls(mut self, ca: &str, certificate: &str, key: &str) -> Self {
        self.tls = true;
        self.file("ca.pem", ca)
            .file("cert.pem", certificate)
            .file("key.pem", key)
            .file("key-and-cert.pem", format!("{key}{certificate}"))
    }

    /// Installs the server if necessary, starts it, and blocks until it serves clients.
    ///
    /// A RocketMQ broker gets a name server of its own, unless `namesrvAddr` is set.
    ///
    /// # Errors
    /// Names the tool to install, or shows the end of the server's log.
    pub fn start(mut self) -> Result<Server> {
        let mut name_server = None;
        if self.kind == Kind::RocketMq && !self.settings.iter().any(|(name, _)| name == "namesrvAddr") {
            let started = Self { kind: Kind::RocketMqNameServer, settings: Vec::new(), ..self.clone() }.start()?;
            self = self.set("namesrvAddr", started.address());
            name_server = Some(Box::new(started));
        }
        let definition = self.kind.get_definition();
        let installed = definition.package().ensure_installed()?;
        let ports = Ports::reserve()?;
        let dir =
            TempDir::with_prefix_in(format!("{:?}-", self.kind).to_lowercase(), create_cache_subdirectory("data")?)?;

        let mut config = ServerConfig::new(installed, dir.path(), ports.main);
        let tls_settings = if self.tls { definition.tls_settings() } else { &[] };
        let defaults = definition.settings().iter().chain(tls_settings).copied();
        for (name, value) in defaults.chain(self.settings.iter().map(|(name, value)| (&**name, &**value))) {
            config.set(name, value);
        }
        config.tls = self.tls;
        config.java_options = self.java_options.iter().map(|option| config.expand_placeholders(option)).collect();
        for (path, contents) in &self.files {
            write_file(&config.dir.join(path), &config.expand_placeholders(contents))?;
        }
        definition.prepare_directory(&config).with_context(|| format!("cannot set up {:?}", self.kind))?;

        let mut server = Server { process: None, name_server, kind: self.kind, config, _dir: dir, _ports: ports };
        server.restart()?;
        Ok(server)
    }
}

/// A real server that listens on loopback only.
///
/// Its methods block. Dropping it ends the process and removes the data, and so does the death of this process.
#[derive(Debug)]
pub struct Server {
    // Fields drop in this order: the process must end before its directory and ports are released.
    process: Option<Process>,
    name_server: Option<Box<Server>>,
    kind: Kind,
    config: ServerConfig,
    _dir: TempDir,
    _ports: Ports,
}

impl Server {
    /// Starts from the settings that the shared servers use.
    pub fn builder(kind: Kind) -> ServerBuilder {
        ServerBuilder { kind, settings: Vec::new(), files: Vec::new(), java_options: Vec::new(), tls: false }
    }

    /// Starts a server with no further settings; see [`ServerBuilder::start`].
    pub fn start(kind: Kind) -> Result<Self> {
        Self::builder(kind).start()
    }

    /// The URL for `expiry::connect`, with no options. A RocketMQ broker's URL points at its name server.
    pub fn url(&self) -> String {
        self.kind.get_definition().url(&self.config)
    }

    /// The port that clients use.
    pub fn port(&self) -> u16 {
        self.config.port
    }

    /// `127.0.0.1:port`.
    pub fn address(&self) -> String {
        self.config.address()
    }

    /// The directory that holds the server's settings, data and log.
    pub fn directory(&self) -> &Path {
        &self.config.dir
    }

    /// The process id, unless the server was killed.
    pub fn pid(&self) -> Option<u32> {
        self.process.as_ref().map(Process::id)
    }

    /// Whether the process is alive, even if paused.
    pub fn is_running(&mut self) -> bool {
        self.process.as_mut().is_some_and(|process| process.exit_status().is_none())
    }

    /// The name server that was started for this RocketMQ broker.
    pub fn name_server(&mut self) -> Option<&mut Server> {
        self.name_server.as_deref_mut()
    }

    /// A program that ships with the server, such as `redis-cli` or `psql`; for a Java server, a main class.
    ///
    /// Pass it the server's address yourself, or it goes to its default port.
    pub fn build_tool_command(&self, program: &str) -> Command {
        self.kind.get_definition().build_tool_command(&self.config, program)
    }

    /// What the server has printed since its latest start.
    pub fn read_log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log_path()).unwrap_or_default()).into_owned()
    }

    /// Crashes the server with SIGKILL and waits for it to die. Its data and ports stay.
    pub fn kill(&mut self) {
        self.send_signal(Signal::KILL);
        self.process = None;
    }

    /// Freezes the server with SIGSTOP: connections stay open and nothing responds.
    pub fn pause(&mut self) {
        self.send_signal(Signal::STOP);
    }

    /// Undoes [`pause`](Self::pause).
    pub fn resume(&mut self) {
        self.send_signal(Signal::CONT);
    }

    /// Kills the server if it runs, starts it on the same port and data, and blocks until it serves clients.
    pub fn restart(&mut self) -> Result<()> {
        self.kill();
        let definition = self.kind.get_definition();
        let deadline = Instant::now() + START_TIMEOUT;
        loop {
            let log = File::create(self.log_path())?;
            let mut command = definition.build_command(&self.config);
            self.process =
                Some(Process::spawn_with_watchdog(&mut command, log, definition.stop_signal(), &self.config.dir)?);
            let Err(error) = self.wait_until_ready(deadline) else { return Ok(()) };
            self.process = None;
            let log = self.read_log();
            if Instant::now() > deadline || !definition.may_retry(&log) {
                let lines: Vec<_> = log.lines().collect();
                let tail = lines[lines.len().saturating_sub(30)..].join("\n");
                return Err(anyhow!("{:?} {error}; its log ends:\n{tail}", self.kind));
            }
        }
    }

    fn wait_until_ready(&mut self, deadline: Instant) -> Result<()> {
        while !self.kind.get_definition().is_ready(&self.config, &self.read_log()) {
            if let Some(status) = self.process.as_mut().and_then(Process::exit_status) {
                bail!("exited while starting ({status})");
            }
            if Instant::now() > deadline {
                bail!("was not ready after {START_TIMEOUT:?}");
            }
            sleep(Duration::from_millis(25));
        }
        Ok(())
    }

    fn send_signal(&mut self, signal: Signal) {
        if let Some(process) = &mut self.process {
            process.signal_all(signal);
        }
    }

    fn log_path(&self) -> PathBuf {
        self.config.dir.join("server.log")
    }
}
