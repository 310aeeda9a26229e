//! A fault of the host consumes no attempt, and leaves no process behind.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use rustix::fs::{Mode, OFlags, fcntl_setfl};
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, kill_process_group, prlimit};
use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};

use crate::fixture::{BLOCKING_SCRIPT, Fixture, PAST, Process, run_to_completion, wait_until};

fn create_sqlite_fixture(timer_count: usize) -> Fixture {
    let fixture = Fixture::with_sqlite();
    fixture.import_timers(timer_count, PAST);
    fixture
}

/// Starts a worker that runs `script`, through the command `wrapper` unless that is empty.
fn start_worker(fixture: &Fixture, wrapper: &[&str], options: &[&str], script: &str) -> Process {
    Process(build_worker_command(fixture, wrapper, options, script).spawn().unwrap())
}

fn build_worker_command(fixture: &Fixture, wrapper: &[&str], options: &[&str], script: &str) -> Command {
    let worker = [env!("CARGO_BIN_EXE_expiry"), "work", "--max-attempts=1"];
    let arguments = [&["--default-signal"], wrapper, &worker, options, &["--", "sh", "-c", script]].concat();
    // `env` resets the signals that the test runner ignores, for example under `nohup`.
    let mut command = Command::new("env");
    command
        .args(arguments)
        .current_dir(fixture.resolve_path(""))
        .env("EXPIRY_URL", &fixture.url)
        .env_remove("EXPIRY_LOG");
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::create(fixture.resolve_path("work.err")).unwrap());
    command
}

fn wait_for_file(fixture: &Fixture, name: &str) {
    wait_until(&format!("{name} exists"), || fixture.resolve_path(name).exists());
}

fn wait_for_log(fixture: &Fixture, text: &str) {
    wait_until(&format!("the log has {text:?}"), || fixture.read_file("work.err").contains(text));
}

/// Waits until the program has written a process id to the file `name`.
fn read_process_id(fixture: &Fixture, name: &str) -> Pid {
    wait_until("the process id is written", || fixture.read_file(name).ends_with('\n'));
    Pid::from_raw(fixture.read_file(name).trim().parse().unwrap()).unwrap()
}

fn list_children(parent_id: Pid) -> Vec<Pid> {
    let listing = run_to_completion(Command::new("pgrep").args(["-P", &parent_id.to_string()])).stdout;
    listing.lines().map(|line| Pid::from_raw(line.parse().unwrap()).unwrap()).collect()
}

fn is_running(process_id: Pid) -> bool {
    fs::read_to_string(format!("/proc/{process_id}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

fn create_full_pipe() -> (PipeReader, PipeWriter) {
    let (reader, mut writer) = io::pipe().unwrap();
    fcntl_setfl(&writer, OFlags::NONBLOCK).unwrap();
    while writer.write(&[b'\n'; 4096]).is_ok() {}
    fcntl_setfl(&writer, OFlags::empty()).unwrap();
    (reader, writer)
}

#[track_caller]
fn assert_no_attempt_consumed(fixture: &Fixture, timer_count: usize) {
    let timers = fixture.run_command(&["export"]).parse_json_lines();
    assert_eq!(timers.len(), timer_count);
    assert!(timers.iter().all(|timer| timer["state"] == "pending" && timer["attempts"] == 0), "{timers:?}");
}

#[test]
fn duplicate_signals_and_hangups_keep_the_grace_period() {
    for signal in [Signal::TERM, Signal::HUP, Signal::QUIT] {
        let fixture = create_sqlite_fixture(1);
        let mut worker = start_worker(&fixture, &[], &[], BLOCKING_SCRIPT);
        wait_for_file(&fixture, "started");
        worker.send_signal(signal);
        sleep(Duration::from_millis(20));
        worker.send_signal(signal);
        wait_until("the worker reacts", || {
            !fixture.read_file("work.err").is_empty() || worker.0.try_wait().unwrap().is_some()
        });
        assert!(
            fixture.read_file("work.err").contains("signal again"),
            "{signal:?}: {}",
            fixture.read_file("work.err")
        );
        worker.send_signal(Signal::HUP);
        fixture.write_file("go", "");
        assert_eq!((worker.wait_for_exit(), fixture.resolve_path("finished").exists()), (Some(0), true), "{signal:?}");
    }
}

#[test]
fn hangup_is_ignored_under_nohup() {
    let fixture = create_sqlite_fixture(2);
    let mut worker = start_worker(&fixture, &["nohup"], &["--until-idle", "--concurrency=1"], BLOCKING_SCRIPT);
    wait_for_file(&fixture, "started");
    worker.send_signal(Signal::HUP);
    fixture.write_file("go", "");
    assert_eq!((worker.wait_for_exit(), fixture.run_successfully(&["export"])), (Some(0), String::new()));
}

#[test]
fn second_signal_releases_running_timers() {
    let fixture = create_sqlite_fixture(1);
    let mut worker = start_worker(&fixture, &[], &[], BLOCKING_SCRIPT);
    wait_for_file(&fixture, "started");
    worker.send_signal(Signal::TERM);
    wait_for_log(&fixture, "signal again");
    assert_eq!(worker.terminate_and_wait(), Some(1));
    assert_no_attempt_consumed(&fixture, 1);
}

#[test]
fn sigterm_to_worker_and_program_consumes_no_attempt() {
    for (trap, is_program_first) in [("", true), ("trap 'exit 143' TERM;", true), ("trap 'exit 1' TERM;", false)] {
        let fixture = create_sqlite_fixture(1);
        let mut worker = start_worker(&fixture, &[], &[], &format!("{trap} echo $$ > program; {BLOCKING_SCRIPT}"));
        let program_id = read_process_id(&fixture, "program");
        if is_program_first {
            kill_process(program_id, Signal::TERM).unwrap();
            wait_until("the program exits", || !is_running(program_id));
            worker.send_signal(Signal::TERM);
        } else {
            worker.send_signal(Signal::TERM);
            wait_for_log(&fixture, "signal again");
            kill_process(program_id, Signal::TERM).unwrap();
        }
        assert_eq!(worker.wait_for_exit(), Some(0));
        assert_no_attempt_consumed(&fixture, 1);
    }
}

#[test]
fn program_that_terminates_itself_consumes_an_attempt() {
    let fixture = create_sqlite_fixture(1);
    assert_eq!(start_worker(&fixture, &[], &["--until-idle"], "kill $$").wait_for_exit(), Some(1));
    assert_eq!(fixture.run_json(&["stats"])["dead"], 1);
}

/// A program with one child that has no environment and one in another session. Returns its script.
fn build_process_tree_script(fixture: &Fixture) -> String {
    fixture.write_file("loop.sh", format!("echo $$ > $1; {BLOCKING_SCRIPT}"));
    "env -i /bin/sh loop.sh child & setsid sh loop.sh session & exec sh loop.sh program".to_owned()
}

fn read_process_tree(fixture: &Fixture) -> [Pid; 3] {
    ["program", "child", "session"].map(|name| read_process_id(fixture, name))
}

#[test]
fn sigkill_to_worker_ends_its_program_and_descendants() {
    let fixture = create_sqlite_fixture(1);
    let mut command = build_worker_command(&fixture, &[], &[], &build_process_tree_script(&fixture));
    let worker = Process(command.process_group(0).spawn().unwrap());
    let (worker_id, process_tree) = (Pid::from_child(&worker.0), read_process_tree(&fixture));
    let children = list_children(worker_id);
    kill_process_group(worker_id, Signal::KILL).unwrap();
    wait_until("every process ends", || !children.iter().chain(&process_tree).any(|id| is_running(*id)));
}

#[test]
fn grace_expiry_ends_descendants_in_other_sessions() {
    let fixture = create_sqlite_fixture(1);
    let mut worker = start_worker(&fixture, &[], &["--grace=10ms"], &build_process_tree_script(&fixture));
    let process_tree = read_process_tree(&fixture);
    assert_eq!(worker.terminate_and_wait(), Some(0));
    wait_until("every process ends", || !process_tree.into_iter().any(is_running));
}

#[test]
fn work_as_process_1_reaps_orphans_and_forwards_signals() {
    let fixture = create_sqlite_fixture(1);
    let container = ["unshare", "--map-root-user", "--pid", "--mount-proc", "--kill-child"];
    let script = format!(
        "(sleep 0.1 & echo $! > orphan); while [ -e /proc/$(cat orphan) ] && [ -e orphan ]; do sleep 0.05; done; {BLOCKING_SCRIPT}"
    );
    let mut unshare = start_worker(&fixture, &container, &[], &script);
    wait_until("the orphan is reaped", || {
        let log = fixture.read_file("work.err");
        assert!(unshare.0.try_wait().unwrap().is_none(), "this test needs user namespaces: {log}");
        fixture.resolve_path("started").exists()
    });
    kill_process(list_children(Pid::from_child(&unshare.0))[0], Signal::TERM).unwrap();
    wait_for_log(&fixture, "signal again");
    fixture.write_file("go", "");
    assert_eq!((unshare.wait_for_exit(), fixture.run_successfully(&["export"])), (Some(0), String::new()));
}

#[test]
fn inherited_sigchld_disposition_loses_no_exit_status() {
    let fixture = create_sqlite_fixture(3);
    let mut worker = start_worker(&fixture, &["--ignore-signal=CHLD"], &["--until-idle"], "true");
    assert_eq!((worker.wait_for_exit(), fixture.run_successfully(&["export"])), (Some(0), String::new()));
}

#[test]
fn unwritable_stdout_stops_the_worker_and_consumes_no_attempt() {
    for case in ["closed pipe", "full device", "file size limit"] {
        const FILE_SIZE_LIMIT: u64 = 64 << 20;
        let fixture = create_sqlite_fixture(20);
        let stdout: Stdio = match case {
            "closed pipe" => {
                let (_, mut writer) = io::pipe().unwrap();
                // A process that another test is starting may briefly hold the read end.
                while writer.write_all(b"\n").is_ok() {}
                writer.into()
            }
            "full device" => File::options().write(true).open("/dev/full").unwrap().into(),
            _ => {
                let file = File::options().create(true).append(true).open(fixture.resolve_path("work.out")).unwrap();
                file.set_len(FILE_SIZE_LIMIT).unwrap();
                file.into()
            }
        };
        let wrapper = ["prlimit", "--core=0", &format!("--fsize={FILE_SIZE_LIMIT}")];
        let mut command = build_worker_command(&fixture, &wrapper, &["--until-idle"], "echo closed");
        let status = Process(command.stdout(stdout).spawn().unwrap()).wait_for_exit();
        assert_no_attempt_consumed(&fixture, 20);
        assert!(status == Some(1) && fixture.read_file("work.err").contains("cannot write the output"), "{case}");
    }
}

#[test]
fn lines_that_a_reader_leaves_in_the_pipe_are_released() {
    let fixture = create_sqlite_fixture(20);
    let mut worker =
        fixture.spawn_command_with("work", &["work", "--until-idle"], |command| _ = command.stdout(Stdio::piped()));
    // A one-byte buffer leaves every later line in the pipe.
    let reader = BufReader::with_capacity(1, worker.0.stdout.take().unwrap());
    let read_lines: Vec<_> = reader.lines().take(3).map(Result::unwrap).collect();
    assert_eq!(worker.wait_for_exit(), Some(0));
    assert_no_attempt_consumed(&fixture, 17);
    let remaining = fixture.run_successfully(&["export"]);
    assert!(read_lines.iter().all(|line| !remaining.contains(line.split_inclusive(',').next().unwrap())));
}

#[test]
fn timeout_while_stdout_is_full_consumes_no_attempt() {
    let (fixture, (_reader, writer)) = (create_sqlite_fixture(1), create_full_pipe());
    let mut command = build_worker_command(&fixture, &[], &["--timeout=200ms", "--grace=10ms"], "echo closed");
    let mut worker = Process(command.stdout(writer).spawn().unwrap());
    wait_for_log(&fixture, "timed out");
    assert_eq!(worker.terminate_and_wait(), Some(0));
    assert_no_attempt_consumed(&fixture, 1);
}

#[test]
fn full_stderr_blocks_no_renewal_program_or_signal() {
    let (fixture, (_reader, writer)) = (create_sqlite_fixture(2), create_full_pipe());
    let script = format!(
        "echo $EXPIRY_KEY >> runs; [ $EXPIRY_KEY = t0 ] || exit 1; head -c 8000000 /dev/zero >&2; {BLOCKING_SCRIPT}"
    );
    let mut command = build_worker_command(&fixture, &[], &["--lease=2s"], &script);
    let mut worker = Process(command.stderr(writer).spawn().unwrap());
    wait_for_file(&fixture, "started");
    let read_lease_end = || fixture.run_json(&["get", "t0"])["next_claim"].clone();
    let first_lease_end = read_lease_end();
    wait_until("the lease is renewed", || read_lease_end() != first_lease_end);
    worker.send_signal(Signal::TERM);
    fixture.write_file("go", "");
    assert_eq!((worker.wait_for_exit(), fixture.run_command(&["get", "t0"]).status), (Some(0), Some(1)));
}

#[test]
fn large_stderr_is_forwarded_without_loss() {
    let fixture = create_sqlite_fixture(1);
    let mut command = build_worker_command(&fixture, &[], &["--until-idle"], "head -c 8000000 /dev/zero >&2");
    let mut worker = Process(command.stderr(Stdio::piped()).spawn().unwrap());
    let byte_count = worker.0.stderr.take().unwrap().read_to_end(&mut Vec::new()).unwrap();
    assert_eq!((worker.wait_for_exit(), byte_count), (Some(0), 8_000_000));
}

#[test]
fn descriptor_limit_lowers_concurrency_instead_of_failing_programs() {
    let fixture = create_sqlite_fixture(64);
    let mut worker = start_worker(&fixture, &["prlimit", "--nofile=40:100"], &["--until-idle"], "sleep 0.3");
    assert_eq!((worker.wait_for_exit(), fixture.run_successfully(&["export"])), (Some(0), String::new()));
    assert!(fixture.read_file("work.err").contains("lowers --concurrency from 64 to 12"));
}

#[test]
fn spawn_is_retried_when_descriptors_run_out() {
    let fixture = Fixture::from_shared_server("REDIS");
    fixture.import_timers(2, PAST);
    let mut command = build_worker_command(&fixture, &[], &["--until-idle", "--concurrency=1"], BLOCKING_SCRIPT);
    let mut worker = Process(command.env("EXPIRY_LOG", "expiry=debug").spawn().unwrap());
    wait_for_file(&fixture, "started");
    let (worker_id, limit) = (Some(Pid::from_child(&worker.0)), getrlimit(Resource::Nofile));
    prlimit(worker_id, Resource::Nofile, Rlimit { current: Some(3), ..limit }).unwrap();
    fixture.write_file("go", "");
    wait_for_log(&fixture, "Too many open files");
    let _ = prlimit(worker_id, Resource::Nofile, limit);
    assert_eq!((worker.wait_for_exit(), fixture.run_successfully(&["export"])), (Some(0), String::new()));
}

#[test]
fn until_idle_fails_without_consuming_attempts_while_the_program_file_stays_busy() {
    let fixture = create_sqlite_fixture(3);
    fs::copy("/bin/sh", fixture.resolve_path("sh")).unwrap();
    let _open_for_writing = File::options().append(true).open(fixture.resolve_path("sh")).unwrap();
    let result = fixture.run_command(&["work", "--until-idle", "--", "./sh", "-c", "true"]);
    assert_no_attempt_consumed(&fixture, 3);
    assert!(result.status == Some(1) && result.stderr.contains("Text file busy"), "{result:?}");
}

#[test]
fn cpu_limit_signal_stops_the_worker_after_running_programs() {
    let fixture = create_sqlite_fixture(1);
    let mut worker = start_worker(&fixture, &["prlimit", "--core=0"], &[], BLOCKING_SCRIPT);
    wait_for_file(&fixture, "started");
    worker.send_signal(Signal::XCPU);
    fixture.write_file("go", "");
    assert_eq!((worker.wait_for_exit(), fixture.run_successfully(&["export"])), (Some(1), String::new()));
}

#[test]
fn printing_a_servers_timers_on_a_terminal_needs_confirmation() {
    for (response, option, expected_status) in [("\n", None, 1), ("y\n", None, 0), ("", Some("--yes"), 0)] {
        let fixture = Fixture::from_shared_server("REDIS");
        fixture.import_timers(1, PAST);
        let mut pty_master =
            File::from(openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap());
        unlockpt(&pty_master).unwrap();
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        let terminal = rustix::fs::open(ptsname(&pty_master, []).unwrap(), flags, Mode::empty()).unwrap();
        let mut worker = fixture.spawn_command_with("work", &["work", "--until-idle"], |command| {
            command.args(option).stdin(terminal.try_clone().unwrap()).stdout(terminal);
        });
        pty_master.write_all(response.as_bytes()).unwrap();
        assert_eq!(worker.wait_for_exit(), Some(expected_status), "{response:?}");
        assert_eq!(fixture.read_file("work.err").contains(fixture.queue()), option.is_none());
        assert_eq!(fixture.run_json(&["stats"])["pending"], expected_status);
    }
}
