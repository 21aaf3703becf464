//! The real binary, with no broker.

#![cfg(test)]

use std::process::{Command, Output};

use tempfile::NamedTempFile;

const VALID: &str = r#"[consumers.billing]
amqp = { url = "amqp://guest:hunter2@127.0.0.1:5672", queue = "orders" }
http = { url = "http://127.0.0.1:8080/orders?token=hunter2" }
"#;

fn steadfast(command: &str) -> Command {
    let mut steadfast = Command::new(env!("CARGO_BIN_EXE_steadfast"));
    steadfast.arg(command).env_remove("RUST_LOG").env_remove("CLICOLOR_FORCE");
    steadfast
}

fn file(text: &str) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    file
}

fn finish(command: &mut Command) -> (Option<i32>, String, String) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    (status.code(), String::from_utf8(stdout).unwrap(), String::from_utf8(stderr).unwrap())
}

#[test]
fn the_demo_shows_every_protection_and_adds_up() {
    let (code, stdout, stderr) = finish(&mut steadfast("demo"));
    assert_eq!((code, &*stderr), (Some(0), ""), "{stdout}");
    for part in ["delayed retry", "copy is dropped", "is poison", "open: consumption is paused", "closed: a probe"] {
        assert!(stdout.contains(part), "no `{part}` in:\n{stdout}");
    }
    assert!(stdout.contains("281 published = 279 charged + 1 duplicate + 1 dead letter"), "{stdout}");
    assert!(!stdout.contains(['\x1b', '\r']));
}

#[test]
fn check_prints_a_summary_and_warns_of_an_unused_downstream() {
    let config = file(&format!("{VALID}[downstreams.payments]"));
    let (code, stdout, stderr) = finish(steadfast("check").arg(config.path()));
    assert_eq!(code, Some(0), "{stderr}");
    assert!(stdout.starts_with("consumer billing: amqp orders -> POST http://127.0.0.1:8080/orders\n"), "{stdout}");
    assert!(stderr.contains("no consumer uses this downstream") && !stderr.contains('\x1b'), "{stderr}");
}

#[test]
fn a_downstream_that_only_a_route_or_a_fallback_names_is_in_use() {
    let config = file(&format!(
        r#"{VALID}
        [[consumers.billing.routes]]
        name = "refunds"
        when.key = "refund"
        http.url = "http://127.0.0.1:8080/refunds"
        downstream = "bank"
        fallbacks = [{{ http.url = "http://127.0.0.1:8081/refunds", downstream = "spare" }}]
        [downstreams.bank]
        [downstreams.spare]"#
    ));
    let (code, stdout, stderr) = finish(steadfast("check").arg(config.path()));
    assert_eq!((code, &*stderr), (Some(0), ""));
    assert!(stdout.contains("route refunds") && stdout.contains("(downstream spare)"), "{stdout}");
}

#[test]
fn a_bad_setting_stops_the_start_with_its_file_line_key_and_remedy() {
    let config = file(&format!("{VALID}retry = {{ jitter = 2 }}"));
    let expected = format!(
        "error: {}, line 4: `consumers.billing.retry.jitter` is 2.0; use a value from 0.0 to 1.0\n",
        config.path().display()
    );
    for command in ["check", "run"] {
        assert_eq!(finish(steadfast(command).arg(config.path())), (Some(2), String::new(), expected.clone()));
    }
}

#[test]
fn a_missing_file_is_named() {
    let (code, _, stderr) = finish(steadfast("run").arg("missing.toml"));
    assert_eq!(code, Some(2));
    assert!(stderr.starts_with("error: missing.toml cannot be read"), "{stderr}");
}

#[test]
fn closed_output_is_no_panic() {
    let config = file(&format!("{VALID}[downstreams.unused]"));
    let closed = || std::io::pipe().unwrap().1;
    for command in [&mut steadfast("demo"), steadfast("check").arg(config.path())] {
        assert_eq!(command.stdout(closed()).stderr(closed()).status().unwrap().code(), Some(0));
    }
}
