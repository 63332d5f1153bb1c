//! Builds and starts the drivers, which are small consumers that each use one kit. `tests/drivers/README.md`
//! describes their arguments and output.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Once;

use super::Bridge;
use super::machine::{QUICK_START, command, run, wait_for};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// A consumer library to test. `Spring` is the Java kit under Spring Boot, and `PythonAsync` is the Python kit's
/// processor for asyncio. The kits for Go and TypeScript have no processor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kit {
    Rust,
    Python,
    PythonAsync,
    Java,
    Spring,
    Go,
    TypeScript,
}

/// A running driver. Dropping it kills the process with SIGKILL.
pub struct Driver {
    pub process: Bridge,
    /// The file to which the driver appends a line for each record that it handles.
    pub output: PathBuf,
}

fn build_kits() {
    static BUILT: Once = Once::new();
    BUILT.call_once(|| drop(run(command(&format!("{ROOT}/scripts/kits")).arg("build"))));
}

/// A command that runs a script from `tests/drivers`, with the Python kit installed.
pub fn python(script: &str) -> Command {
    build_kits();
    let mut python = command(&format!("{ROOT}/target/python/bin/python"));
    python.env_clear().arg(format!("{ROOT}/tests/drivers/{script}"));
    python
}

/// A command that runs one of the workspace's Cargo examples, which are built on first use.
fn rust(example: &str) -> Command {
    static BUILT: Once = Once::new();
    let profile = if cfg!(debug_assertions) { "dev" } else { "release" };
    BUILT.call_once(|| {
        drop(run(command(env!("CARGO"))
            .args(["build", "-q", "--examples", "--profile", profile])
            .current_dir(ROOT)))
    });
    let path = Path::new(env!("CARGO_BIN_EXE_outfall")).with_file_name("examples").join(example);
    let mut program = command(path.to_str().unwrap());
    program.env_clear();
    program
}

/// A command that runs `main` with the Java kit on the class path. `main` is a class name or a source file.
fn java(main: &str) -> Command {
    build_kits();
    let mut java = command("java");
    let target = format!("{ROOT}/tests/drivers/java/target");
    java.env_clear().envs(std::env::var("PATH").map(|path| ("PATH", path)));
    if cfg!(debug_assertions) {
        java.arg("-Xmx128m").args(QUICK_START.split(' '));
    }
    java.args(["-cp", &format!("{target}/classes:{target}/dependency/*"), main]);
    java
}

/// A command that runs a program that was built with the Go kit.
fn go(program: &str) -> Command {
    build_kits();
    let mut go = command(&format!("{ROOT}/target/go/{program}"));
    go.env_clear();
    go
}

/// A command that runs a script that was built with the TypeScript kit.
fn node(script: &str) -> Command {
    build_kits();
    let mut node = command("node");
    node.env_clear().envs(std::env::var("PATH").map(|path| ("PATH", path)));
    node.arg(format!("{ROOT}/target/typescript/{script}"));
    node
}

impl Kit {
    /// Each kit that has a gate of its own.
    pub const ALL: [Kit; 6] = [Kit::Rust, Kit::Python, Kit::Java, Kit::Spring, Kit::Go, Kit::TypeScript];

    /// The command that starts this kit's driver.
    pub fn command(self) -> Command {
        match self {
            Kit::Rust => rust("driver"),
            Kit::Python | Kit::PythonAsync => python("driver.py"),
            Kit::Java => java("drivers.Plain"),
            Kit::Spring => java("drivers.Spring"),
            Kit::Go => go("driver"),
            Kit::TypeScript => node("driver.js"),
        }
    }

    /// The command that starts this kit's `balances` example.
    pub fn example(self) -> Command {
        match self {
            Kit::Rust => rust("balances"),
            Kit::Python | Kit::PythonAsync => python("../../clients/python/examples/balances.py"),
            Kit::Java | Kit::Spring => java(&format!("{ROOT}/clients/java/examples/Balances.java")),
            Kit::Go => go("balances"),
            Kit::TypeScript => node("balances.js"),
        }
    }
}

impl Driver {
    /// The partition, offset and key of each record that a driver has handled. The key is `-` if there is none. A
    /// last line that is still incomplete is skipped.
    pub fn read(output: &Path) -> Vec<(i32, i64, String)> {
        let parse = |line: &str| {
            let words: Vec<_> = line.strip_suffix('\n')?.split(' ').collect();
            Some((words[0].parse().unwrap(), words[1].parse().unwrap(), words[2].to_owned()))
        };
        std::fs::read_to_string(output).unwrap_or_default().split_inclusive('\n').filter_map(parse).collect()
    }

    /// The key of each record handled so far. It is the routing key, or the Kafka key for a driver of a bank.
    pub fn keys(&self) -> Vec<String> {
        Driver::read(&self.output).into_iter().map(|(.., key)| key).collect()
    }

    /// Waits until the driver has handled as many records as there are `keys`, and asserts that they have these
    /// keys.
    #[track_caller]
    pub fn wait_for_keys(&self, keys: &[&str]) {
        wait_for(&format!("a consumer to handle {keys:?}"), || self.keys().len() >= keys.len());
        assert_eq!(self.keys(), keys);
    }
}
