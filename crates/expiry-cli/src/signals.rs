//! Handles the signals that request shutdown.

use std::io;

use tokio::signal;

/// A signal that asks the process to stop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(windows, expect(dead_code))]
pub enum StopSignal {
    Interrupt,
    Terminate,
    Quit,
    Hangup,
    /// The soft `RLIMIT_CPU` was reached. The kernel sends SIGKILL at the hard one.
    CpuLimit,
}

#[cfg(unix)]
impl StopSignal {
    pub const ALL: [Self; 5] = [Self::Interrupt, Self::Terminate, Self::Quit, Self::Hangup, Self::CpuLimit];

    pub fn to_os_signal(self) -> rustix::process::Signal {
        use rustix::process::Signal;
        match self {
            Self::Interrupt => Signal::INT,
            Self::Terminate => Signal::TERM,
            Self::Quit => Signal::QUIT,
            Self::Hangup => Signal::HUP,
            Self::CpuLimit => Signal::XCPU,
        }
    }
}

/// Receives each [`StopSignal`]. Once this is created, those signals no longer terminate the process.
#[cfg(unix)]
pub struct Signals(Vec<(StopSignal, signal::unix::Signal)>);

#[cfg(unix)]
impl Signals {
    pub fn install_handlers() -> io::Result<Self> {
        // Without a handler, a write past `RLIMIT_FSIZE` kills the process instead of returning an error.
        let _ = install_handler(rustix::process::Signal::XFSZ)?;
        let signals = StopSignal::ALL.into_iter().filter(|signal| *signal != StopSignal::Hangup || !is_under_nohup());
        signals.map(|signal| Ok((signal, install_handler(signal.to_os_signal())?))).collect::<Result<_, _>>().map(Self)
    }

    pub async fn next(&mut self) -> StopSignal {
        use std::task::Poll;
        std::future::poll_fn(|context| {
            let received =
                self.0.iter_mut().find_map(|(signal, stream)| stream.poll_recv(context).is_ready().then_some(*signal));
            received.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

/// The handler stays installed after the result is dropped.
#[cfg(unix)]
pub fn install_handler(signal: rustix::process::Signal) -> io::Result<signal::unix::Signal> {
    signal::unix::signal(signal.as_raw().into())
}

/// Whether SIGHUP was ignored when the process started. A handler would undo that, for child processes too.
#[cfg(unix)]
fn is_under_nohup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| u128::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    // Without `/proc` the disposition cannot be read, but `nohup` never leaves standard error on a terminal.
    mask.map_or_else(|| !io::IsTerminal::is_terminal(&io::stderr()), |mask| mask & 1 != 0)
}

/// Receives Ctrl-C. Once this is created, Ctrl-C no longer terminates the process.
#[cfg(windows)]
pub struct Signals(signal::windows::CtrlC);

#[cfg(windows)]
impl Signals {
    pub fn install_handlers() -> io::Result<Self> {
        signal::windows::ctrl_c().map(Self)
    }

    pub async fn next(&mut self) -> StopSignal {
        self.0.recv().await;
        StopSignal::Interrupt
    }
}
