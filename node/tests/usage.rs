//! The binary describes itself. This test also makes cargo build it for the suite in `tests/`.

use std::process::Command;

fn stdout_of(flag: &str) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_slotmesh")).arg(flag).output().unwrap();
    assert!(output.status.success(), "`slotmesh {flag}` failed: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn version_is_the_packages() {
    assert_eq!(stdout_of("--version").trim(), concat!("slotmesh ", env!("CARGO_PKG_VERSION")));
}

#[test]
fn help_lists_the_commands() {
    let help = stdout_of("--help");
    for command in ["run", "add", "invite", "join", "connect", "doctor"] {
        let listed = help.lines().any(|line| line.split_whitespace().next() == Some(command));
        assert!(listed, "`{command}` is missing from:\n{help}");
    }
}
