//! The Lua scripts. Each is a concatenation of files from `lua/`.

use std::sync::LazyLock;

use redis::Cmd;

pub struct Script {
    source: &'static str,
    hash: String,
}

macro_rules! scripts {
    ($($name:ident = $($file:literal)+;)*) => {$(
        pub static $name: LazyLock<Script> =
            LazyLock::new(|| Script::new(concat!($(include_str!(concat!("lua/", $file, ".lua"))),+)));
    )*};
}

scripts! {
    OPEN = "keys" "open";
    SAMPLE = "keys" "sample";
    CREATE = "keys" "guard" "clock" "signal" "create";
    CANCEL = "keys" "guard" "cancel";
    FINISH = "keys" "guard" "finish";
    CHANGE = "keys" "guard" "clock" "signal" "record" "change";
    CLAIM = "keys" "guard" "clock" "record" "claim";
    TOUCH = "keys" "touch";
    PROBE = "keys" "probe";
    READ = "keys" "guard" "clock" "read";
    STATS = "keys" "guard" "clock" "record" "stats";
    LIST_DEAD = "keys" "clock" "record" "range" "list_dead";
    FIND_LEASES = "keys" "clock" "record" "range" "find_leases";
}

impl Script {
    fn new(source: &'static str) -> Self {
        Self { source, hash: redis::Script::new(source).get_hash().to_owned() }
    }

    /// Creates an `EVALSHA` request with `keys`. The caller appends the arguments.
    pub fn create_request(&'static self, keys: &[&str]) -> Request {
        let mut command = Cmd::with_capacity(16, 512);
        command.arg("EVALSHA").arg(&self.hash).arg(keys.len()).arg(keys);
        Request { command, script: Some(self) }
    }
}

/// A plain command or a script call.
#[derive(Clone)]
pub struct Request {
    pub command: Cmd,
    script: Option<&'static Script>,
}

impl Request {
    pub fn arg(mut self, arg: impl redis::ToRedisArgs) -> Self {
        self.command.arg(arg);
        self
    }

    /// The equivalent `EVAL` command, for a server that has not cached the script. `None` for a plain command.
    pub fn to_eval_command(&self) -> Option<Cmd> {
        let mut command = redis::cmd("EVAL");
        command.arg(self.script?.source);
        for arg in self.command.args_iter().skip(2) {
            if let redis::Arg::Simple(bytes) = arg {
                command.arg(bytes);
            }
        }
        Some(command)
    }
}

/// Creates a request for the plain command `name`.
pub fn create_command(name: &str) -> Request {
    Request { command: redis::cmd(name), script: None }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn probe_runs_every_command_of_writes_and_claims() {
        for script in [&OPEN, &CREATE, &CANCEL, &FINISH, &CHANGE, &CLAIM, &TOUCH, &FIND_LEASES] {
            // A refused `pcall` does not fail its script.
            for call in script.source.replace("pcall(", "").split("call('").skip(1) {
                let (name, _) = call.split_once('\'').unwrap();
                assert!(PROBE.source.contains(&format!("call('{name}'")), "probe.lua does not run {name}");
            }
        }
    }
}
