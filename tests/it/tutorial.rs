//! Follows docs/tutorial.md, on free ports.
//!
//! A YAML block is saved as `weir.yaml`. In a console block, a line with `$` is run, and the lines
//! under it must be what it prints, where `…` stands for anything.

use std::net::TcpStream;

use crate::support::*;

/// Whether `printed` is `expected`, with any text in place of each `…`. Runs of spaces count as
/// one.
fn is_like(printed: &str, expected: &str) -> bool {
    let squeezed = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
    let printed = format!("^{}$", squeezed(printed));
    let expected = format!("^{}$", squeezed(expected));
    let mut pieces = expected.split('…').map(str::trim);
    pieces
        .try_fold(printed.as_str(), |rest, piece| {
            Some(rest.split_once(piece)?.1)
        })
        .is_some()
}

#[test]
fn the_tutorials_commands_print_what_it_says() {
    let mut page = std::fs::read_to_string(format!("{ROOT}/docs/tutorial.md")).unwrap();
    let ports = ["3000", "8080", "9090"].map(|usual| (usual, free_port()));
    for (usual, port) in ports {
        page = page
            .replace(&format!(":{usual}"), &format!(":{port}"))
            .replace(&format!(" {usual} "), &format!(" {port} "));
    }
    let files = Scratch::new().variable("no_proxy", "*");
    std::os::unix::fs::symlink(env!("CARGO_BIN_EXE_weir"), files.path("weir")).unwrap();
    let shell = |line: &str| files.shell(&format!("PATH=$PWD:$PATH; exec 2>&1; {line}"));
    let mut servers = Vec::new();
    let mut commands = 0;

    for block in page.split("```").skip(1).step_by(2) {
        if let Some(config) = block.strip_prefix("yaml\n") {
            files.write("weir.yaml", config);
            continue;
        }
        for step in block.split("\n$ ").skip(1) {
            let (line, expected) = step.split_once('\n').unwrap_or((step, ""));
            commands += 1;
            if let Some(server) = line.strip_suffix(" &") {
                let (_, port) = ports[servers.len()];
                servers.push(Process::spawn(&mut shell(&format!(
                    "exec {server} >>log 2>&1"
                ))));
                until("it listens", || {
                    TcpStream::connect(("127.0.0.1", port)).is_ok()
                });
                continue;
            }
            let printed = Scratch::output(&mut shell(line)).out;
            assert!(is_like(&printed, expected), "$ {line}\n{printed}");
        }
    }
    assert!(commands > 10 && servers.len() == 2);
}
