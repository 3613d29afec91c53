//! The `lazuli` command. Results go to standard output, progress and errors to standard error.

// These macros panic if the stream is closed or full.
#![deny(clippy::print_stdout, clippy::print_stderr)]

mod bench;
mod chat;
mod check;
mod convert;
mod devices;
mod embed;
mod generate;
mod hub;
mod inspect;
mod model;
mod perplexity;
mod progress;
mod serve;
mod source;
mod template;
mod timings;
mod transcribe;

use clap::{Parser, Subcommand};
use std::process::ExitCode;

/// Run language models on any GPU, and convert their checkpoints.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// List the GPUs, best first
    Devices {
        /// Test each kind of kernel on the first against the CPU, and print a report
        #[arg(long)]
        check: bool,
        /// Add the headline timings to the report, which takes under a minute
        #[arg(long)]
        bench: bool,
    },
    /// Find the fastest shapes of the kernels for the first GPU, and store them for later runs
    Tune,
    /// Continue a prompt
    Generate(generate::Arguments),
    /// Hold a conversation, one line of standard input for each turn
    Chat(generate::Writing),
    /// Answer requests over HTTP, as OpenAI's interface does
    Serve(serve::Arguments),
    /// Measure how well a model predicts a text
    Perplexity(perplexity::Arguments),
    /// Measure how fast a model reads and writes tokens
    Bench(bench::Arguments),
    /// Turn each line of a text into a vector
    Embed(embed::Arguments),
    /// Write down what is said in a recording
    Transcribe(transcribe::Arguments),
    /// Quantize, cast or reshard a model, without a GPU
    Convert(convert::Arguments),
    /// List a checkpoint's tensors
    Inspect(source::Source),
    #[command(name = template::COMMAND, hide = true)]
    RenderTemplate,
}

fn main() -> ExitCode {
    let Arguments { command, json } = Arguments::parse();
    let outcome = match command {
        Command::Devices { check: false, bench: false } => devices::run(json),
        Command::Devices { check, bench } => devices::report(check, bench, json),
        Command::Tune => devices::tune(json),
        Command::Generate(arguments) => generate::run(&arguments, json),
        Command::Chat(writing) => chat::run(&writing, json),
        Command::Serve(arguments) => serve::run(&arguments, json),
        Command::Perplexity(arguments) => perplexity::run(&arguments, json),
        Command::Bench(arguments) => bench::run(&arguments, json),
        Command::Embed(arguments) => embed::run(&arguments, json),
        Command::Transcribe(arguments) => transcribe::run(&arguments, json),
        Command::Convert(arguments) => convert::run(&arguments, json),
        Command::Inspect(source) => inspect::run(&source, json),
        Command::RenderTemplate => template::serve(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // The reader has all that it wants, as with `| head`.
        Err(error)
            if error
                .downcast_ref::<std::io::Error>()
                .is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            progress::tell(format!("error: {error:#}\n"));
            ExitCode::FAILURE
        }
    }
}
