//! What the fuzz targets share.
//!
//! A target writes its seeds when it starts, with our own writers, and then gives each input to a
//! parser and to the code that uses the result. An error is a right answer. A panic, an overflow, a
//! gigabyte of memory or [`MAX_CPU_SECONDS`] on one input is a finding.

pub mod mutate;
pub mod samples;

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{env, fs, panic, process, ptr};

use serde_json::Value;
use trainio_core::{Progress, Result};
use trainio_store::Location;

/// libFuzzer's own limit is on the clock, which a busy machine would pass with no fault of ours.
pub const MAX_CPU_SECONDS: libc::time_t = 10;

/// Prepares the process, and adds what `seeds` gives to the target's corpus.
pub fn start(target: &str, seeds: impl FnOnce() -> Result<Vec<Vec<u8>>>) {
    extern "C" fn give_up(_signal: libc::c_int) {
        eprintln!("one input took more than {MAX_CPU_SECONDS} seconds of CPU time");
        process::abort();
    }
    // SAFETY: no other thread runs yet, and the handler ends the process.
    unsafe {
        env::set_var("HF_HUB_OFFLINE", "1");
        env::set_var("TRAINIO_CACHE", path("cache"));
        libc::signal(libc::SIGPROF, give_up as *const () as libc::sighandler_t);
    }
    // libFuzzer's hook aborts on every panic, even on one that a library catches and reports.
    let abort = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        if !trainio_core::is_panic_caught() {
            abort(info);
        }
    }));
    let folder = env::var_os("TRAINIO_FUZZ_FOLDER").unwrap_or(env!("CARGO_MANIFEST_DIR").into());
    let corpus = PathBuf::from(folder).join("corpus").join(target);
    fs::create_dir_all(&corpus).unwrap();
    fs::create_dir_all(path("")).unwrap();
    for (number, seed) in seeds().unwrap().iter().enumerate() {
        fs::write(corpus.join(format!("seed-{number}")), seed).unwrap();
    }
}

/// Tries one input, against the limit on time and with an empty cache.
pub fn attempt(parse: impl FnOnce(&dyn Progress) -> Result<()>) {
    let limit_cpu_time = |tv_sec| {
        let [it_interval, it_value] =
            [0, tv_sec].map(|tv_sec| libc::timeval { tv_sec, tv_usec: 0 });
        let timer = libc::itimerval { it_interval, it_value };
        // SAFETY: `timer` outlives the call, and the old value may be left unasked for.
        unsafe { libc::setitimer(libc::ITIMER_PROF, &timer, ptr::null_mut()) };
    };
    limit_cpu_time(MAX_CPU_SECONDS);
    if let Err(error) = parse(&Impatient::default()) {
        assert!(!error.message().is_empty());
    }
    limit_cpu_time(0);
    let _ = fs::remove_dir_all(path("cache"));
}

fn path(name: &str) -> PathBuf {
    env::temp_dir().join(format!("trainio-fuzz-{}", process::id())).join(name)
}

/// A name in this process's own folder.
pub fn place(name: &str) -> Location {
    path(name).into()
}

/// Puts a file there, with none of the care of publishing.
pub fn put(name: &str, content: &[u8]) -> Location {
    fs::write(path(name), content).unwrap();
    place(name)
}

/// Whether any string could name a URL, or a path outside this process's folder. Such an input is
/// left out, so that the fuzzer reaches no server and no other file.
pub fn leads_outside(value: &Value) -> bool {
    match value {
        Value::String(text) => text.contains(['/', '~']) || text.contains(".."),
        Value::Array(items) => items.iter().any(leads_outside),
        Value::Object(entries) => entries.values().any(leads_outside),
        _ => false,
    }
}

/// Cancels a job that is long and says so, as a valid file can ask for.
#[derive(Default)]
struct Impatient(AtomicU64);

impl Progress for Impatient {
    fn add(&self, amount: u64) {
        self.0.fetch_add(1000 + amount.min(1 << 30), Ordering::Relaxed);
    }

    fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed) > 400_000
    }
}
