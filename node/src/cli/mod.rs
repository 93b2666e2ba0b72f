//! The command line. `run` is the node; nearly every other command is a client of its admin API.

mod add;
mod call;
mod client;
mod client_config;
mod connect;
mod doctor;
mod fleet;
mod import;
mod node;
mod output;
mod partners;
mod services;
mod stdio;
mod tokens;

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use clap::{CommandFactory, Parser, Subcommand};

use self::output::{Format, hint, out};
use crate::{home, sample};

/// Runs MCP servers, with a process for each session, and shares them with partners.
#[derive(Parser)]
#[command(name = "slotmesh", version, after_help = AFTER_HELP)]
struct Cli {
    /// The node's folder [default: $SLOTMESH_HOME, else $XDG_STATE_HOME/slotmesh, else
    /// ~/.local/state/slotmesh]
    #[arg(long, global = true, value_name = "DIR", help_heading = "Global options")]
    home: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

const AFTER_HELP: &str = "\
A TARGET is SERVICE or PARTNER/SERVICE. To try it:
  slotmesh run --demo
  slotmesh call demo echo '{\"text\": \"hello\"}'";

#[derive(Subcommand)]
enum Command {
    /// Run the node, until SIGINT or SIGTERM
    Run(node::Run),
    /// Show who the node is, where it listens, and a link to its status page
    Status(Format),
    /// Register a command or a URL as a service, if its first probe succeeds
    Add(Box<add::Add>),
    /// Remove a service, with its sessions and stored grants
    Remove(services::Remove),
    /// Register the servers in an MCP client's config file
    Import(import::Import),
    /// List the local services and those that partners share
    List(Format),

    /// Call one tool, and print its result
    Call(call::Call),
    /// Serve one session on stdin and stdout, for clients that run commands
    Connect(connect::Connect),
    /// Print what to paste into MCP clients, each with a token of its own
    ClientConfig(client_config::ClientConfig),
    /// Print, limit or revoke a local client's bearer token
    Token(tokens::Token),
    /// List the local clients and their limits
    Tokens(Format),

    /// Print a single-use ticket that pairs a partner with this node
    Invite(partners::Invite),
    /// List the open invites, or cancel one
    Invites(partners::Invites),
    /// Pair with the node that made a ticket
    Join(partners::Join),
    /// Show or change what a partner may use
    Grant(partners::Grant),
    /// Unpair from a partner, both ways
    Revoke(partners::Revoke),
    /// List partners, with their connections and fingerprints
    Partners(Format),
    /// Print the node's peer id
    Id(node::Id),

    /// List sessions, spares, probes and bridges, with their processes
    Ps(Format),
    /// End one session
    Kill(fleet::Kill),
    /// Print what a service's processes wrote to stderr
    Logs(fleet::Logs),
    /// Print the audit log, one JSON object on each line
    Audit(fleet::Audit),
    /// Apply the config file again, and print what changed
    Reload,
    /// Validate a config file; needs no node
    Check(node::Check),
    /// Look for faults in the node and its setup, and say how to fix each
    Doctor(doctor::Args),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },

    /// The stdio server behind `run --demo`
    #[command(hide = true)]
    SampleServer,
}

pub fn main() -> ExitCode {
    let Cli { home, command } = Cli::parse();
    run(home, command).unwrap_or_else(|error| {
        hint!("error: {}", client::explain(&error));
        ExitCode::FAILURE
    })
}

fn run(home: Option<PathBuf>, command: Command) -> anyhow::Result<ExitCode> {
    let home = || home.map_or_else(home::default_path, Ok);
    match command {
        Command::SampleServer => sample::run()?,
        Command::Run(run) => run.run(home()?)?,
        Command::Check(check) => check.run()?,
        Command::Id(node::Id { key_file: Some(file) }) => node::id_of_key(&file)?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "slotmesh", &mut script);
            out!("{}", String::from_utf8_lossy(&script).trim_end());
        }
        command => {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let outcome = runtime.block_on(ask_node(&home()?, command));
            // A read of a terminal cannot be cancelled, and must not keep the process alive.
            runtime.shutdown_background();
            return outcome;
        }
    }
    Ok(ExitCode::SUCCESS)
}

async fn ask_node(home: &Path, command: Command) -> anyhow::Result<ExitCode> {
    if let Command::Doctor(args) = command {
        return doctor::run(home, args).await;
    }
    let node = &mut client::connect(home).await?;
    match command {
        Command::Status(format) => node::status(node, home, format).await,
        Command::Add(add) => add.run(node).await,
        Command::Remove(remove) => remove.run(node).await,
        Command::Import(import) => import.run(node, home).await,
        Command::List(format) => services::list(node, format).await,
        Command::Call(call) => call.run(node).await,
        Command::Connect(connect) => connect.run(node).await,
        Command::ClientConfig(config) => config.run(node, home).await,
        Command::Token(token) => token.run(node).await,
        Command::Tokens(format) => tokens::list(node, format).await,
        Command::Invite(invite) => invite.run(node).await,
        Command::Invites(invites) => invites.run(node).await,
        Command::Join(join) => join.run(node).await,
        Command::Grant(grant) => grant.run(node).await,
        Command::Revoke(revoke) => revoke.run(node).await,
        Command::Partners(format) => partners::list(node, format).await,
        Command::Id(_) => node::id(node).await,
        Command::Ps(format) => fleet::ps(node, format).await,
        Command::Kill(kill) => kill.run(node).await,
        Command::Logs(logs) => logs.run(node).await,
        Command::Audit(audit) => audit.run(node).await,
        Command::Reload => node::reload(node).await,
        Command::Run(_)
        | Command::Check(_)
        | Command::Doctor(_)
        | Command::Completions { .. }
        | Command::SampleServer => unreachable!("these need no node"),
    }
    .map(|()| ExitCode::SUCCESS)
}
