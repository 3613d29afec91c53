//! `lazuli transcribe`

use crate::model::Running;
use crate::progress::count_bar;
use lazuli::Device;
use lazuli::speech::{Audio, Task, TranscribeOptions, Whisper};
use std::io::{Read, Write, stdin, stdout};
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    running: Running,
    /// A recording or a video: WAV, FLAC, MP3, Ogg Vorbis, MP4 and others. With -, standard input
    audio: PathBuf,
    /// The spoken language, such as fr or French [default: detected]
    #[arg(long)]
    language: Option<String>,
    /// Write it down in English, whatever is spoken
    #[arg(long)]
    translate: bool,
    /// Print subtitles in the SubRip format
    #[arg(long, conflicts_with = "json")]
    srt: bool,
    /// Let the model write one segment and not time it, for up to 30 seconds of audio
    #[arg(long)]
    no_timestamps: bool,
}

fn read(path: &Path) -> anyhow::Result<Audio> {
    if path != "-" {
        return Ok(Audio::open(path)?);
    }
    let mut bytes = Vec::new();
    stdin().read_to_end(&mut bytes)?;
    Ok(Audio::decode(&bytes)?)
}

pub fn run(arguments: &Arguments, json: bool) -> anyhow::Result<()> {
    let (audio, device, path) = (read(&arguments.audio)?, Device::new()?, arguments.running.source.path()?);
    let whisper = arguments.running.load_with(|options| Whisper::load(&device, &path, options))?;
    let bar = count_bar("transcribing", "seconds", audio.seconds() as u64);
    let options = TranscribeOptions {
        language: arguments.language.as_deref(),
        task: arguments.translate.then_some(Task::Translate),
        timestamps: !arguments.no_timestamps,
        progress: &|done, _| bar.set_position(done as u64),
    };
    let transcript = whisper.transcribe(&audio, &options)?;
    drop(bar);
    if arguments.srt {
        return Ok(write!(stdout(), "{}", transcript.to_srt())?);
    }
    Ok(writeln!(stdout(), "{}", if json { serde_json::to_string(&transcript)? } else { transcript.text })?)
}
