//! `/v1/audio/transcriptions`

use super::error::{ApiError, ApiResult};
use super::{Served, Server, Shared, check_length, in_time};
use axum::Json;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, FromRequest, Multipart, Request, State};
use axum::response::{IntoResponse, Response};
use lazuli::speech::{Audio, TranscribeOptions};
use serde_json::{Value, json};
use std::collections::BTreeMap;

const MAX_BYTES: usize = 64 << 20;
/// The most recordings in memory, the one that is being transcribed among them.
pub const MAX_WAITING: usize = 32;

/// The fields of a form. The name that a client gives its file is never looked at.
type Form = BTreeMap<String, Bytes>;

pub fn limit() -> DefaultBodyLimit {
    DefaultBodyLimit::max(MAX_BYTES)
}

async fn read(request: Request) -> ApiResult<Form> {
    let mut parts = Multipart::from_request(request, &()).await.map_err(|it| ApiError::invalid(it.body_text()))?;
    let (mut form, wrong) =
        (Form::new(), |it: axum::extract::multipart::MultipartError| ApiError::new(it.status(), it.body_text()));
    while let Some(field) = parts.next_field().await.map_err(wrong)? {
        form.insert(field.name().unwrap_or_default().to_owned(), field.bytes().await.map_err(wrong)?);
    }
    Ok(form)
}

pub async fn answer(State(server): Shared, request: Request) -> ApiResult<Response> {
    check_length(&request, MAX_BYTES)?;
    let (place, form) = (server.take_places(1)?, in_time(read(request)).await?);
    server.in_turn(place, move |server| transcribe(server, &form)).await
}

fn transcribe(server: &Server, form: &Form) -> ApiResult<Response> {
    let Served::Speech(whisper) = &server.served else { return Err(server.cannot("transcribe speech")) };
    let text = |name: &str| {
        form.get(name).map(|bytes| String::from_utf8_lossy(bytes).into_owned()).filter(|it| !it.is_empty())
    };
    let (format, language) = (text("response_format").unwrap_or("json".into()), text("language"));
    let unsupported = [
        ("response_format", !["json", "text", "srt", "verbose_json"].contains(&&*format)),
        ("prompt", text("prompt").is_some()),
        ("temperature", text("temperature").is_some_and(|it| it.parse() != Ok(0.0))),
        ("stream", text("stream").is_some_and(|it| it != "false")),
        ("timestamp_granularities[]", text("timestamp_granularities[]").is_some_and(|it| it != "segment")),
    ];
    if let Some((param, _)) = unsupported.into_iter().find(|(_, is_unsupported)| *is_unsupported) {
        return Err(ApiError::unsupported(param));
    }
    let file = form.get("file").ok_or_else(|| ApiError::invalid("the form has no file").about("file"))?;
    let audio = Audio::decode(file).map_err(|error| ApiError::invalid(error).about("file"))?;
    let transcript =
        whisper.transcribe(&audio, &TranscribeOptions { language: language.as_deref(), ..Default::default() })?;
    Ok(match &*format {
        "text" => transcript.text.into_response(),
        "srt" => transcript.to_srt().into_response(),
        "json" => Json(json!({ "text": transcript.text })).into_response(),
        _ => {
            let segments = transcript.segments.iter().enumerate().map(
                |(id, it)| json!({ "id": id, "start": it.start, "end": it.end, "text": it.text, "tokens": it.tokens }),
            );
            let answer = json!({
                "task": "transcribe", "language": transcript.language, "duration": audio.seconds(),
                "text": transcript.text, "segments": Value::from_iter(segments),
            });
            Json(answer).into_response()
        }
    })
}
