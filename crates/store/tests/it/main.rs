//! The store against a real file system.

use std::fs;
use std::io::Read;
use std::os::unix::fs::symlink;

use serde::{Deserialize, Serialize};
use tempfile::TempDir;
use trainio_core::{ErrorKind, Silent};
use trainio_store::{
    Fingerprint, Location, Scratch, Staged, Versioned, expand, hub, publish, publish_together,
};

fn folder_with(names: &[&str]) -> (TempDir, Location) {
    let folder = tempfile::tempdir().unwrap();
    for name in names {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, "old").unwrap();
    }
    let location = folder.path().into();
    (folder, location)
}

fn names(locations: Vec<Location>) -> Vec<String> {
    locations.iter().map(Location::file_name).collect()
}

fn staged(target: &Location, content: &str) -> Staged {
    let mut staged = Staged::create(target).unwrap();
    staged.append(content.as_bytes()).unwrap();
    staged
}

#[test]
fn a_set_appears_only_when_published_and_leaves_nothing_else() {
    let (_guard, folder) = folder_with(&["a.bin", "a.idx"]);
    let (bin, idx) = (folder.join("a.bin"), folder.join("a.idx"));
    drop(staged(&bin, "abandoned"));
    let files = [staged(&bin, "tokens"), staged(&idx, "index")];
    assert_eq!(files[0].fingerprint(), Fingerprint::of(b"tokens"));
    assert_eq!(bin.read_text().unwrap(), "old");
    publish(files).unwrap();
    assert_eq!([bin.read_text().unwrap(), idx.read_text().unwrap()], ["tokens", "index"]);
    assert_eq!(names(folder.list().unwrap()), ["a.bin", "a.idx"]);
}

#[test]
fn a_set_that_cannot_be_published_changes_nothing() {
    let (guard, folder) = folder_with(&["a.idx"]);
    let targets = ["a.bin", "a.json", "a.idx"].map(|name| folder.join(name));
    let files = targets.each_ref().map(|target| staged(target, "new"));
    fs::create_dir(guard.path().join("a.json")).unwrap();
    assert!(publish(files).is_err());
    assert!(!targets[0].exists());
    assert_eq!(targets[2].read_text().unwrap(), "old");
}

#[test]
fn sets_that_cannot_be_published_all_stay_old() {
    let (guard, folder) = folder_with(&["valid", "train", "shared"]);
    let [valid, record, train, shared] =
        ["valid", "record", "train", "shared"].map(|name| staged(&folder.join(name), "new"));
    fs::create_dir(guard.path().join("record")).unwrap();
    assert!(publish_together([vec![valid], vec![record, train]], Some(shared)).is_err());
    for name in ["valid", "train", "shared"] {
        assert_eq!(folder.join(name).read_text().unwrap(), "old");
    }
}

#[test]
fn what_a_killed_writer_left_is_deleted_and_a_link_is_not_followed() {
    let (guard, folder) = folder_with(&[".a.partial", "precious"]);
    symlink("precious", guard.path().join(".b.partial")).unwrap();
    publish([staged(&folder.join("a"), "1")]).unwrap();
    publish([staged(&folder.join("b"), "2")]).unwrap();
    let contents = folder.list().unwrap().into_iter().map(|file| file.read_text().unwrap());
    assert_eq!(contents.collect::<Vec<_>>(), ["1", "2", "old"]);
}

#[test]
fn writers_of_one_target_take_turns() {
    let (_guard, folder) = folder_with(&[]);
    let target = folder.join("count");
    let add_one = || {
        let mut staged = Staged::create(&target).unwrap();
        staged.append(&[target.read().map_or(0, |bytes| bytes[0]) + 1]).unwrap();
        publish([staged]).unwrap();
    };
    std::thread::scope(|scope| (0..12).for_each(|_| drop(scope.spawn(add_one))));
    assert_eq!(target.read().unwrap(), [12]);
}

#[test]
fn ranges_are_checked_before_anything_is_allocated() {
    let (_guard, folder) = folder_with(&[]);
    let mut scratch = Scratch::beside(&folder.join("out")).unwrap();
    scratch.append(b"0123456789").unwrap();
    let source = scratch.into_source().unwrap();
    assert!(folder.list().unwrap().is_empty());
    assert_eq!(source.read_range(2..5).unwrap(), b"234");
    assert_eq!(source.read_range(0..u64::MAX).unwrap_err().kind(), ErrorKind::BadInput);
    assert_eq!(source.fingerprint(&Silent).unwrap(), Fingerprint::of(&source.map().unwrap()));
    let mut tail = String::new();
    source.reader(7..99).read_to_string(&mut tail).unwrap();
    assert_eq!(tail, "789");
}

#[test]
fn names_win_over_globs_and_folders_are_walked_in_order() {
    let (guard, folder) = folder_with(&["d[1].txt", "d1.txt", "sub/b.txt", "sub/.hidden", "a.md"]);
    symlink("..", guard.path().join("sub/loop")).unwrap();
    let is_text = &mut |file: &Location| file.extension().as_deref() != Some("md");
    let mut found = |pattern| expand(&folder.join(pattern).to_string(), is_text).map(names);
    assert_eq!(found("d[1].txt").unwrap(), ["d[1].txt"]);
    assert_eq!(found("d*.txt").unwrap(), ["d1.txt", "d[1].txt"]);
    assert_eq!(found("").unwrap(), ["d1.txt", "d[1].txt", "b.txt"]);
    assert_eq!(found("x[").unwrap_err().kind(), ErrorKind::NotFound);
}

#[test]
fn a_later_version_or_another_format_is_refused() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Note {
        count: u64,
    }
    impl Versioned for Note {
        const FORMAT: &str = "trainio.note";
        const VERSION: u32 = 1;
    }
    let text = Note { count: u64::MAX }.to_json().unwrap();
    let read =
        |from, to| Note::from_json(text.replacen(from, to, 1).as_bytes()).map_err(|e| e.kind());
    assert_eq!(read("", ""), Ok(Note { count: u64::MAX }));
    assert_eq!(read(": 1,", ": 2,"), Err(ErrorKind::Unsupported));
    assert_eq!(read("note", "other"), Err(ErrorKind::BadInput));
}

#[test]
fn a_hub_name_cannot_leave_the_cache() {
    assert!(hub::Repository::parse("hf://org/name@refs/pr/1").is_some());
    for name in ["../name", "org/name@../x", "/name", "a/b/c", "org/", ""] {
        assert_eq!(hub::Repository::parse(name), None, "{name}");
    }
}

#[test]
fn options_follow_a_url_and_are_never_shown() {
    let options = serde_json::json!({"key": "id", "secret": "hidden"});
    let options = trainio_store::StorageOptions::from_json(&options).unwrap();
    let bucket = Location::parse("s3://bucket/a#1").unwrap().with_options(&options);
    let web = Location::parse("https://me:hidden@host/a#1?b").unwrap();
    let signed = Location::parse("https://host/a?sig=hidden").unwrap();
    let files = [bucket, web, signed].map(|it| it.join("x/../b?").with_suffix(".idx"));

    let shown = ["s3://bucket/a#1/b?.idx", "https://host/a/b%3F.idx", "https://host/a/b%3F.idx"];
    assert_eq!(files.each_ref().map(Location::to_string), shown);
    assert_eq!(serde_json::json!(files), serde_json::json!(shown));
    assert!(!format!("{files:?} {options:?}").contains("hidden"));

    let sent = trainio_store::to_json_with_secrets(&files).unwrap();
    assert_eq!(serde_json::from_str::<[Location; 3]>(&sent).unwrap(), files);
    assert!(files.iter().zip(shown).all(|(file, it)| *file != Location::parse(it).unwrap()));
    assert_eq!(serde_json::json!(files), serde_json::json!(shown));
}
