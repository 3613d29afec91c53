//! Forking, rewinding, sharing and saving, for each kind of state.

use crate::common::*;
use crate::*;
use lazuli::lm::{Sampling, Session};
use lazuli::{Error, Options};

/// Keys that are kept for ever, a window, a recurrence, and positions that change with the length.
const KINDS: [&str; 4] = ["granite", "gemma4_moe", "qwen3_5", "phi3"];

/// Adds `more` to `session`, and checks the logits against those of its tokens read at once.
#[track_caller]
fn check(session: &mut Session, more: &[u32]) {
    let got = values(&session.prefill(more).unwrap());
    let want = values(&session.model().cache().prefill(session.tokens()).unwrap());
    assert_within(&format!("{} after {session:?}", session.model().config()["model_type"]), &got, &want, |_| 2e-4);
}

#[test]
fn forks_go_their_own_ways_and_any_length_can_be_rewound_to() {
    for name in KINDS {
        let (mut first, text) = (load(family(name)).unwrap().session(), tokens());
        first.prefill(&text[..70]).unwrap();
        let mut second = first.fork();
        check(&mut first, &text[70..140]);
        check(&mut second, &[5]);
        check(&mut first, &[6]);
        // Into the page that the fork has too, and then to where only the tokens are left.
        for len in [140, 69, 3, 0] {
            first.truncate(len);
            check(&mut first, &[7]);
            first.shrink();
        }
        drop(first);
        check(&mut second, &[8]);
    }
}

#[test]
fn a_generation_that_is_dropped_leaves_a_session_that_goes_on_from_its_tokens() {
    for name in KINDS {
        let mut session = load(family(name)).unwrap().session();
        let ids = session
            .generate(&tokens()[..96], &Sampling::default(), 99)
            .unwrap()
            .take(8)
            .collect::<Result<Vec<_>, _>>()
            .unwrap();
        let likeliest = |len: usize| {
            let logits = session.model().cache().prefill(&[&tokens()[..96], &ids[..len]].concat()).unwrap();
            logits.argmax(0).item::<i32>().unwrap() as u32
        };
        assert_eq!([ids[0], ids[4], ids[5], ids[7]], [0, 4, 5, 7].map(likeliest), "{name}");
        assert_eq!(session.tokens()[96..], ids[..7]);
        check(&mut session, &[9]);
    }
}

#[test]
fn a_shared_prefix_is_stored_and_computed_once() {
    let gpu = fresh();
    let (model, prefix) = (load_on(&gpu, family("granite")).unwrap(), tokens().repeat(6));
    // The first step uploads the rope's frequencies.
    model.session().prefill(&[1]).unwrap();
    let empty = gpu.memory().live_bytes;
    let mut sessions = Vec::new();
    let mut add = |last: u32| {
        let (mut session, mut first) = (model.session(), None);
        session.prefill_with(&[&prefix[..], &[last]].concat(), |done, _| Ok(_ = first.get_or_insert(done))).unwrap();
        sessions.push(session);
        (first.unwrap(), gpu.memory().live_bytes - empty)
    };
    let (one, many) = (add(0), (1..10).map(&mut add).last().unwrap());
    assert!(one.0 == 0 && many.0 == prefix.len() && many.1 <= 2 * one.1, "{one:?} became {many:?}");
    check(&mut sessions[4], &[1]);

    let before = gpu.counters();
    let fork = sessions[0].fork();
    assert_eq!((gpu.counters(), fork.len()), (before, 901));
    drop((sessions, fork));
    assert_eq!(gpu.memory().live_bytes, empty);
}

#[test]
fn a_window_or_a_recurrence_shares_a_prefix_once_two_sessions_have_shown_where_it_ends() {
    for name in ["gemma4_moe", "qwen3_5"] {
        let (model, mut newest) = (load(family(name)).unwrap(), None);
        let cached = [0, 1, 2, 3].map(|own: u32| {
            let (mut session, mut first) = (model.session(), None);
            let prompt = [&tokens()[..70], &[own; 80]].concat();
            session.prefill_with(&prompt, |done, _| Ok(_ = first.get_or_insert(done))).unwrap();
            // Further pieces push out the states that are kept for rewinding.
            (0..4).for_each(|_| drop(session.prefill(&[5, 6]).unwrap()));
            newest = Some(session);
            first.unwrap()
        });
        assert_eq!(cached, [0, 0, 70, 70], "{name}");
        check(&mut newest.unwrap(), &[1]);
    }
}

#[test]
fn a_window_takes_no_more_memory_for_a_longer_text() {
    let gpu = fresh();
    let mut session = load_on(&gpu, family("mistral")).unwrap().session();
    let after = Vec::from_iter(
        (0..16).map(|_| session.prefill(&tokens()[..64]).map(|_| ()).map(|()| gpu.memory().live_bytes).unwrap()),
    );
    assert_eq!(after[6], after[15]);
}

#[test]
fn prefill_reports_its_progress_and_can_be_cancelled() {
    let (mut session, long) = (load(family("qwen3_5")).unwrap().session(), tokens().repeat(4));
    session.prefill(&[1, 2, 3]).unwrap();
    let stop = Error::Invalid("stop".into());
    assert_eq!(
        session.prefill_with(&long, |done, _| if done > 3 { Err(stop.clone()) } else { Ok(()) }).err(),
        Some(stop)
    );
    assert_eq!(session.tokens(), [1, 2, 3]);
    let mut told = Vec::new();
    session
        .prefill_with(&long, |done, total| {
            told.push((done, total));
            Ok(())
        })
        .unwrap();
    assert_eq!(told, [(3, 603), (515, 603), (603, 603)]);
    check(&mut session, &[4]);
}

/// The logits after `prompt`, and how many of its tokens had been read at each report.
fn logits_and_progress(model: &Model, prompt: &[u32]) -> (Vec<f64>, Vec<usize>) {
    let mut told = Vec::new();
    let logits = model.cache().prefill_with(prompt, |done, _| {
        told.push(done);
        Ok(())
    });
    (values(&logits.unwrap()), told)
}

#[test]
fn a_long_prompt_is_read_in_long_pieces_if_there_is_memory_for_them() {
    let (gpu, folder, long) = (fresh(), copy_of("families/granite"), tokens().repeat(15));
    edit(&folder, "config.json", serde_json::json!({ "max_position_embeddings": 4096 }), &[]);
    let model = load_on(&gpu, &folder).unwrap();
    let in_short_pieces = {
        let mut cache = model.cache();
        long.chunks(512).map(|piece| values(&cache.prefill(piece).unwrap())).last().unwrap()
    };
    let enough_for_short = gpu.memory().peak_bytes * 11 / 10;
    for (budget, ends) in [(None, &[0, 2048, 2250][..]), (Some(enough_for_short), &[0, 512])] {
        gpu.set_memory_budget(budget);
        let (logits, told) = logits_and_progress(&model, &long);
        assert!(told.starts_with(ends), "{told:?}");
        assert_within("logits", &logits, &in_short_pieces, |_| 2e-4);
    }
}

#[test]
fn a_prompt_is_read_in_short_pieces_if_a_long_one_passes_the_limits_of_the_adapter() {
    let small_bindings = unrestricted(Options { max_binding_bytes: Some(1 << 15), ..Options::default() });
    let folder = copy_of("families/mixtral");
    edit(&folder, "config.json", serde_json::json!({ "max_position_embeddings": 4096 }), &[]);
    let [(got, short_ends), (want, long_ends)] = [&small_bindings, gpu()]
        .map(|device| logits_and_progress(&load_on(device, &folder).unwrap(), &tokens().repeat(9)));
    assert_eq!((short_ends, long_ends), (vec![0, 512, 1350], vec![0, 1350]));
    assert_within("logits", &got, &want, |_| 2e-4);
}

/// Checks that `session` goes on from its state, and reads none of its tokens again.
#[track_caller]
fn check_has_state(session: &mut Session) {
    let (len, mut first) = (session.len(), None);
    session.fork().prefill_with(&[3], |done, _| Ok(_ = first.get_or_insert(done))).unwrap();
    assert_eq!(first, Some(len));
    check(session, &[3]);
}

#[test]
fn a_saved_session_goes_on_in_another_load_of_its_model_on_another_thread() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("chat.session");
    for name in KINDS {
        let mut session = load(family(name)).unwrap().session();
        session.prefill(&tokens()).unwrap();
        session.save(&file).unwrap();
        let mut loaded = load(family(name)).unwrap().load_session(&file).unwrap();
        assert_eq!(loaded.tokens(), tokens());
        std::thread::spawn(move || check_has_state(&mut loaded)).join().unwrap();
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);

    // In another precision it has only its tokens.
    let halves = Model::load(gpu(), family("phi3"), &LoadOptions::default()).unwrap();
    assert_eq!(
        values(&halves.load_session(&file).unwrap().prefill(&[3]).unwrap()),
        values(&halves.cache().prefill(&[tokens(), vec![3]].concat()).unwrap())
    );
    let other = load(family("mistral")).unwrap();
    assert_refused(other.load_session(&file), "other weights");
    assert_refused(other.load_session(family("mistral")), "not a saved session");
    assert_refused(other.prefill(&mut halves.cache(), &[1]), "another model");
    other.session().save(&file).unwrap();
    assert!(other.load_session(&file).unwrap().is_empty());
    std::fs::write(&file, &std::fs::read(&file).unwrap()[..99]).unwrap();
    assert_refused(other.load_session(&file), "chat.session");
}

#[test]
fn sessions_of_version_1_open() {
    for name in ["gemma4_moe", "qwen3_5"] {
        let model = load(family(name)).unwrap();
        let mut session = model.load_session(data(&format!("sessions/{name}.session"))).unwrap();
        assert_eq!(session.tokens(), &tokens()[..90]);
        check_has_state(&mut session);
    }
}
