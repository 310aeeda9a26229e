//! Pinned installs in the cache directory: conda-forge packages for native servers, Maven artifacts for Java ones.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, io};

use anyhow::{Context, Result, ensure};

/// Where servers are installed and keep their data.
///
/// This is `$EXPIRY_SERVERS_DIR`, or `expiry-servers` in the user's cache directory. Root gets `/var/cache`, because
/// PostgreSQL then runs as another user, who cannot enter root's home.
pub fn cache_dir() -> PathBuf {
    let set = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    if let Some(dir) = set("EXPIRY_SERVERS_DIR") {
        return std::path::absolute(&dir).unwrap_or(dir);
    }
    let base = if rustix::process::geteuid().is_root() {
        PathBuf::from("/var/cache")
    } else {
        set("XDG_CACHE_HOME").or_else(|| Some(set("HOME")?.join(".cache"))).unwrap_or_else(env::temp_dir)
    };
    base.join("expiry-servers")
}

/// Returns the directory `name` inside [`cache_dir`], and creates it if necessary.
pub(super) fn create_cache_subdirectory(name: &str) -> Result<PathBuf> {
    let dir = cache_dir().join(name);
    fs::create_dir_all(&dir)
        .with_context(|| format!("cannot create {}; set EXPIRY_SERVERS_DIR to a writable directory", dir.display()))?;
    Ok(dir)
}

#[derive(Clone, Copy, Debug, Hash)]
pub(super) enum Package {
    Conda {
        name: &'static str,
        version: &'static str,
    },
    /// `files` are written before the build: a `pom.xml`, Java sources, and class path resources under `classes/`.
    Maven {
        name: &'static str,
        files: &'static [(&'static str, &'static str)],
    },
}

impl Package {
    /// Installs the package unless that was done before. Several processes may call this concurrently.
    pub fn ensure_installed(self) -> Result<Installed> {
        let name = self.format_directory_name();
        let installs = create_cache_subdirectory("installs")?;
        let home = installs.join(&name);
        let finished = home.join(".installed");
        let lock = File::create(installs.join(format!("{name}.lock")))?;
        lock.lock()?;
        if !finished.exists() {
            eprintln!("installing {name} into {}", installs.display());
            if home.exists() {
                fs::remove_dir_all(&home)?;
            }
            match self {
                Self::Conda { name, version } => install_conda(&home, name, version)?,
                Self::Maven { files, .. } => install_maven(&home, files)?,
            }
            File::create(finished)?;
        }
        Ok(Installed { package: self, home })
    }

    fn format_directory_name(self) -> String {
        match self {
            Self::Conda { name, version } => format!("{name}-{version}"),
            Self::Maven { name, files } => {
                // An edit to the files must not find the old build.
                let mut hasher = DefaultHasher::new();
                files.hash(&mut hasher);
                format!("{name}-{:08x}", hasher.finish() as u32)
            }
        }
    }
}

#[derive(Debug)]
pub(super) struct Installed {
    package: Package,
    home: PathBuf,
}

impl Installed {
    /// Runs a program of a conda package, or a main class of a Maven one.
    pub fn build_command(&self, program: &str, java_options: &[String]) -> Command {
        match self.package {
            Package::Conda { .. } => Command::new(self.home.join("bin").join(program)),
            Package::Maven { .. } => {
                let mut java = Command::new("java");
                java.args(java_options).arg("-cp").arg(format!("{0}/classes:{0}/jars/*", self.home.display()));
                java.arg(program);
                java
            }
        }
    }
}

fn install_conda(home: &Path, name: &str, version: &str) -> Result<()> {
    let mut create = Command::new("micromamba");
    create.args(["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge", "--prefix"]);
    run_setup_command(create.arg(home).arg(format!("{name}={version}")))
}

fn install_maven(home: &Path, files: &[(&str, &str)]) -> Result<()> {
    for (name, contents) in files {
        write_file(&home.join(name), contents)?;
    }
    write_file(&home.join("parent-pom.xml"), include_str!("java/parent-pom.xml"))?;
    let copy = "org.apache.maven.plugins:maven-dependency-plugin:3.11.0:copy-dependencies";
    let options = ["--batch-mode", "--quiet", "-DincludeScope=runtime", "-DoutputDirectory=jars"];
    // The `validate` phase checks the Java and Maven versions that the parent POM requires.
    run_setup_command(Command::new("mvn").current_dir(home).args(options).args(["validate", copy]))?;
    for (source, _) in files.iter().filter(|(name, _)| name.ends_with(".java")) {
        run_setup_command(Command::new("javac").current_dir(home).args([
            "-proc:none",
            "-cp",
            "jars/*",
            "-d",
            "classes",
            source,
        ]))?;
    }
    Ok(())
}

pub(super) fn write_file(path: &Path, contents: &str) -> Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::write(path, contents).with_context(|| format!("cannot write {}", path.display()))
}

/// Runs a set-up step to its end, and shows its output only if it fails.
pub(super) fn run_setup_command(command: &mut Command) -> Result<()> {
    let output = command.output().map_err(|error| describe_spawn_error(command, error))?;
    ensure!(
        output.status.success(),
        "{} failed ({}):\n{}{}",
        command.get_program().display(),
        output.status,
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr),
    );
    Ok(())
}

pub(super) fn describe_spawn_error(command: &Command, error: io::Error) -> anyhow::Error {
    let program = command.get_program().to_string_lossy();
    let advice = match (&*program, error.kind()) {
        ("micromamba", io::ErrorKind::NotFound) => "; install micromamba and put it on PATH",
        ("mvn" | "java" | "javac", io::ErrorKind::NotFound) => "; install JDK 25 and Maven 3.10 and put them on PATH",
        (_, io::ErrorKind::PermissionDenied) => "; set EXPIRY_SERVERS_DIR to a directory that every user can enter",
        _ => "",
    };
    anyhow::anyhow!("cannot run {program}: {error}{advice}")
}
