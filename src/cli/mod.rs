//! The command line.

mod admin_client;
mod block;
mod check;
mod config_file;
mod demo;
mod events;
mod explain;
mod grant;
mod keygen;
mod output;
mod policy_test;
mod replay;
mod run;
mod status;
mod stored_crawler_lists;
mod take;
mod usage;
mod why_and_reset;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::{config, wire};
use config_file::{File, load};
use output::{Failure, Outcome, block_on, complain, print, print_json, show};

#[derive(Parser)]
#[command(
    name = "weir",
    version,
    about,
    max_term_width = 110,
    after_help = "\
Examples:
  weir demo                                                 try Weir, with nothing else installed
  weir run --upstream http://127.0.0.1:3000 --limit 20/s    put one per-IP limit in front of a backend
  weir suggest access.log                                   get a config that fits your traffic
  weir replay -c weir.yaml access.log                       see which clients a config would refuse
  weir why --api-key acme-ci                                learn why a client gets 429"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start a sample backend behind a sample config, and print requests to try
    Demo(demo::Options),
    /// Run the gateway
    #[command(
        after_help = "Examples:\n  weir run -c weir.yaml\n  weir run --upstream http://127.0.0.1:3000 --limit 100/min"
    )]
    Run(run::Options),
    /// Check a config, and describe each route's limits
    #[command(after_help = "Example:\n  weir check -c weir.yaml")]
    Check(check::Options),
    /// Show what would happen to one request, without counting it against any limit
    #[command(
        after_help = "Example:\n  weir explain -H 'X-API-Key: KEY' --ip 192.0.2.1 https://api.example.com/search"
    )]
    Explain(explain::Options),
    /// Run a file of tests against a config, on a simulated clock and with no network
    #[command(
        after_help = "Examples:\n  weir test\n  weir test -c weir.yaml plans.test.yaml logins.test.yaml"
    )]
    Test(policy_test::Options),
    /// Test a config on access logs, and report which clients it would refuse
    #[command(
        after_help = "Examples:\n  weir replay -c weir.yaml access.log access.log.1.gz\n  weir replay -c now.yaml --against next.yaml access.log"
    )]
    Replay(replay::Options),
    /// Suggest a config that fits the traffic in access logs
    #[command(
        after_help = "Example:\n  weir suggest --upstream http://127.0.0.1:3000 access.log > weir.yaml"
    )]
    Suggest(replay::Suggest),
    /// Make an API key, and print the line to add to the config
    #[command(after_help = "Example:\n  weir keygen acme-ci --plan pro")]
    Keygen(keygen::Options),
    /// Show a running gateway's config, store, upstreams, limits and logins
    Status(admin_client::Options),
    /// Show the busiest and the most refused clients, live or over a past span of time
    #[command(after_help = "Examples:\n  weir top\n  weir top --since 12h --by network")]
    Top(status::Top),
    /// List what has happened: floods, lockouts, quotas, blocks and failures
    #[command(after_help = "Examples:\n  weir events --since 12h\n  weir events --follow --json")]
    Events(events::Listing),
    /// Make a running gateway read its config again
    Reload(admin_client::Options),
    /// Show each limit on one client: how much is used, how much is left, and any lockout
    #[command(
        after_help = "Examples:\n  weir why --ip 192.0.2.1\n  weir why --account pat@example.com\n  weir why --limit per-org --key acme"
    )]
    Why(why_and_reset::Question),
    /// Clear one client's counts and lockouts
    #[command(after_help = "Example:\n  weir reset --api-key acme-ci --limit per-key")]
    Reset(why_and_reset::Question),
    /// Block a client for a time: its requests get 403
    #[command(after_help = "Example:\n  weir block --ip 203.0.113.0/24 --for 1h --reason scraping")]
    Block(block::Block),
    /// Remove a block
    Unblock(block::About),
    /// List blocks and lockouts
    #[command(after_help = "Examples:\n  weir blocks\n  weir blocks --addresses --limit scanners")]
    Blocks(block::Blocks),
    /// Change one limit for one client, for a time
    #[command(
        after_help = "Example:\n  weir grant --tenant acme --limit tpm --rate 500000/min --for 2h --reason launch"
    )]
    Grant(grant::Grant),
    /// End a client's grants
    Ungrant(grant::Ungrant),
    /// List grants
    Grants(admin_client::Options),
    /// Show the usage of tenants, API keys or users
    #[command(
        after_help = "Examples:\n  weir usage\n  weir usage --from 2027-01 --to 2027-01 --csv\n  weir usage --tenant acme --daily"
    )]
    Usage(usage::Options),
    /// Take units from a limit, and exit with 75 if it refuses
    #[command(
        after_help = "Examples:\n  weir take exports acme --units 5\n  weir take vendor --wait 30s -- ./sync-orders"
    )]
    Take(take::Options),
    /// Print the config's JSON Schema, for editors
    Schema,
    /// Print a shell completion script
    #[command(after_help = "Example:\n  weir completions bash > /etc/bash_completion.d/weir")]
    Completions { shell: clap_complete::Shell },
}

/// Parses the command line and runs it. Bad usage exits with 2.
pub fn main() -> ExitCode {
    // The Redis client builds its TLS settings from the process's default.
    let _ = wire::cryptography().install_default();
    let outcome = match Cli::parse().command {
        Command::Demo(options) => demo::run(options),
        Command::Run(options) => run::run(options),
        Command::Check(options) => check::run(&options),
        Command::Explain(options) => explain::run(&options),
        Command::Test(options) => policy_test::run(&options),
        Command::Replay(options) => replay::run(&options),
        Command::Suggest(options) => replay::suggest(&options),
        Command::Keygen(options) => keygen::run(&options),
        Command::Status(options) => status::status(&options),
        Command::Top(options) => status::top(&options),
        Command::Events(options) => events::run(&options),
        Command::Reload(options) => status::reload(&options),
        Command::Why(options) => why_and_reset::why(options),
        Command::Reset(options) => why_and_reset::reset(options),
        Command::Block(options) => block::block(options),
        Command::Unblock(options) => block::unblock(options),
        Command::Blocks(options) => block::blocks(&options),
        Command::Grant(options) => grant::grant(options),
        Command::Ungrant(options) => grant::ungrant(options),
        Command::Grants(options) => grant::grants(&options),
        Command::Usage(options) => usage::run(&options),
        Command::Take(options) => take::run(options),
        Command::Schema => print_json(&config::json_schema()),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "weir", &mut script);
            print(&String::from_utf8_lossy(&script))
        }
    };
    match outcome {
        Ok(()) => return ExitCode::SUCCESS,
        Err(Failure::Message(message)) => complain(&format!("error: {message}")),
        Err(Failure::Config(diagnostics)) => show(&diagnostics),
        Err(Failure::Reported) => {}
        Err(Failure::Status(status)) => return status.into(),
    }
    ExitCode::FAILURE
}
