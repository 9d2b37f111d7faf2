//! The command as a user meets it: exit codes and all output.
//!
//! After a deliberate change, rerun with `INSTA_UPDATE=always` and read the difference.

mod pack;

use std::fmt::Write;
use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use tempfile::TempDir;

/// A folder that holds the examples, and a transcript of the commands run in it.
struct Terminal {
    folder: TempDir,
    transcript: String,
}

impl Terminal {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        for name in ["tokenizer", "chats.jsonl"] {
            let example = format!("{}/../../examples/{name}", env!("CARGO_MANIFEST_DIR"));
            symlink(example, folder.path().join(name)).unwrap();
        }
        Self { folder, transcript: String::new() }
    }

    fn write(&mut self, name: &str, content: impl AsRef<[u8]>) -> &mut Self {
        fs::write(self.folder.path().join(name), content).unwrap();
        self
    }

    fn run(&mut self, line: &str) -> &mut Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_trainio"));
        let done = command.args(line.split(' ')).current_dir(&self.folder).output().unwrap();
        let (stdout, stderr) = (done.stdout, done.stderr);
        let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        let stderr: String = stderr.lines().map(|line| format!("! {line}\n")).collect();
        let code = done.status.code().unwrap();
        writeln!(self.transcript, "$ trainio {line}\n{stdout}{stderr}[exit {code}]\n").unwrap();
        self
    }

    fn transcript(&self) -> String {
        self.transcript.lines().map(|line| format!("{}\n", line.trim_end())).collect()
    }
}

#[test]
fn the_plain_program_says_what_ray_needs() {
    let line = "pack chats.jsonl --tokenizer tokenizer --pack-size 512 -o out.npy --ray auto";
    insta::assert_snapshot!(Terminal::new().run(line).transcript(), @r"
    $ trainio pack chats.jsonl --tokenizer tokenizer --pack-size 512 -o out.npy --ray auto
    ! error: `--ray` needs Python, and this `trainio` is the plain program
    !
    ! hint: run `pip install 'trainio[ray]'`, and use the `trainio` that it installs
    [exit 1]
    ");
}
