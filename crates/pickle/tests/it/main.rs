//! Pickles that Python wrote, and bytes that nothing did.

use proptest::prelude::*;
use trainio_core::{ErrorKind, Result};
use trainio_pickle::{ListIndex, MAX_DEPTH, Node, OpReader, Pickle, Value, Writer};

/// One value in protocols 0 to 5; see [`EXPECTED`].
const PROTOCOLS: [&[u8]; 6] = [
    b"(lp0\n(dp1\nVk\np2\n(lp3\nI1\naI300\naI-70000\naL1099511627776L\naL11805916207174113034\
      24L\nasa(dp4\ng2\n(NI01\nF0.5\ntp5\nsaV\xe9\x5cu000a\x5cu005c\x5cu20ac\x5cU0001f600\np6\
      \naccollections\nOrderedDict\np7\n(tRp8\ng2\n(tsag1\na.",
    b"]q\x00(}q\x01X\x01\x00\x00\x00kq\x02]q\x03(K\x01M,\x01J\x90\xee\xfe\xffL1099511627776L\n\
      L1180591620717411303424L\nes}q\x04h\x02(NI01\nG?\xe0\x00\x00\x00\x00\x00\x00tq\x05sX\x0b\
      \x00\x00\x00\xc3\xa9\n\x5c\xe2\x82\xac\xf0\x9f\x98\x80q\x06ccollections\nOrderedDict\nq\
      \x07)Rq\x08h\x02)sh\x01e.",
    b"\x80\x02]q\x00(}q\x01X\x01\x00\x00\x00kq\x02]q\x03(K\x01M,\x01J\x90\xee\xfe\xff\x8a\x06\
      \x00\x00\x00\x00\x00\x01\x8a\x09\x00\x00\x00\x00\x00\x00\x00\x00@es}q\x04h\x02N\x88G?\xe0\
      \x00\x00\x00\x00\x00\x00\x87q\x05sX\x0b\x00\x00\x00\xc3\xa9\n\x5c\xe2\x82\xac\xf0\x9f\x98\
      \x80q\x06ccollections\nOrderedDict\nq\x07)Rq\x08h\x02)sh\x01e.",
    b"\x80\x03]q\x00(}q\x01X\x01\x00\x00\x00kq\x02]q\x03(K\x01M,\x01J\x90\xee\xfe\xff\x8a\x06\
      \x00\x00\x00\x00\x00\x01\x8a\x09\x00\x00\x00\x00\x00\x00\x00\x00@es}q\x04h\x02N\x88G?\xe0\
      \x00\x00\x00\x00\x00\x00\x87q\x05sX\x0b\x00\x00\x00\xc3\xa9\n\x5c\xe2\x82\xac\xf0\x9f\x98\
      \x80q\x06ccollections\nOrderedDict\nq\x07)Rq\x08h\x02)sh\x01e.",
    b"\x80\x04\x95t\x00\x00\x00\x00\x00\x00\x00]\x94(}\x94\x8c\x01k\x94]\x94(K\x01M,\x01J\x90\
      \xee\xfe\xff\x8a\x06\x00\x00\x00\x00\x00\x01\x8a\x09\x00\x00\x00\x00\x00\x00\x00\x00@es\
      }\x94h\x02N\x88G?\xe0\x00\x00\x00\x00\x00\x00\x87\x94s\x8c\x0b\xc3\xa9\n\x5c\xe2\x82\xac\
      \xf0\x9f\x98\x80\x94\x8c\x0bcollections\x94\x8c\x0bOrderedDict\x94\x93\x94)R\x94h\x02)s\
      h\x01e.",
    b"\x80\x05\x95t\x00\x00\x00\x00\x00\x00\x00]\x94(}\x94\x8c\x01k\x94]\x94(K\x01M,\x01J\x90\
      \xee\xfe\xff\x8a\x06\x00\x00\x00\x00\x00\x01\x8a\x09\x00\x00\x00\x00\x00\x00\x00\x00@es\
      }\x94h\x02N\x88G?\xe0\x00\x00\x00\x00\x00\x00\x87\x94s\x8c\x0b\xc3\xa9\n\x5c\xe2\x82\xac\
      \xf0\x9f\x98\x80\x94\x8c\x0bcollections\x94\x8c\x0bOrderedDict\x94\x93\x94)R\x94h\x02)s\
      h\x01e.",
];
const EXPECTED: &str = "[{'k': [1, 300, -70000, 1099511627776, big 9]}, {'k': (None, true, 0.5)}, \
    'é\n\\€😀', collections.OrderedDict() {'k': ()}, {'k': [1, 300, -70000, 1099511627776, big 9]}]";

fn describe(pickle: &Pickle, value: Value) -> String {
    let list = |items: &[Value]| -> String {
        items.iter().map(|&item| describe(pickle, item)).collect::<Vec<_>>().join(", ")
    };
    let dict = |entries: &[(Value, Value)]| -> String {
        entries.iter().map(|&(key, item)| format!("{}: {}", list(&[key]), list(&[item]))).collect()
    };
    match (value, pickle.node(value)) {
        (Value::Bool(value), _) => value.to_string(),
        (Value::Int(value), _) => value.to_string(),
        (Value::Float(value), _) => value.to_string(),
        (_, Some(Node::Str(text))) => format!("'{text}'"),
        (_, Some(Node::BigInt(bytes))) => {
            format!("big {}", bytes.iter().rposition(|&byte| byte != 0).unwrap() + 1)
        }
        (_, Some(Node::List(items))) => format!("[{}]", list(items)),
        (_, Some(Node::Tuple(items))) => format!("({})", list(items)),
        (_, Some(Node::Dict(entries))) => format!("{{{}}}", dict(entries)),
        (_, Some(Node::Object(object))) => {
            let (arguments, entries) = (list(&object.arguments), dict(&object.entries));
            format!("{}({arguments}) {{{entries}}}", pickle.type_name(value))
        }
        _ => pickle.type_name(value),
    }
}

fn load_by_index(bytes: &[u8]) -> Result<Vec<Pickle>> {
    let index = ListIndex::scan(OpReader::new(bytes, bytes.len() as u64))?;
    let read =
        |part: std::ops::Range<u64>| Ok(bytes[part.start as usize..part.end as usize].into());
    (0..index.num_items()).map(|number| index.load(number, &read)).collect()
}

#[test]
fn every_protocol_gives_the_same_value_whole_or_item_by_item() {
    for bytes in PROTOCOLS {
        let pickle = Pickle::load(bytes).unwrap();
        assert_eq!(describe(&pickle, pickle.root()), EXPECTED);
        let items = pickle.items(pickle.root()).unwrap();
        assert_eq!(items[0], items[4], "a shared object stays one object");

        let items = load_by_index(bytes).unwrap();
        let items: Vec<_> = items.iter().map(|item| describe(item, item.root())).collect();
        assert_eq!(format!("[{}]", items.join(", ")), EXPECTED);
    }
}

#[test]
fn every_cut_is_an_error() {
    for bytes in PROTOCOLS {
        for end in 0..bytes.len() {
            assert_eq!(Pickle::load(&bytes[..end]).unwrap_err().kind(), ErrorKind::BadInput);
            assert_eq!(load_by_index(&bytes[..end]).unwrap_err().kind(), ErrorKind::BadInput);
        }
    }
}

#[test]
fn python_2_strings_instances_and_following_pickles_are_read() {
    let mut bytes = &b"(S'a\\n\\x41'\nL-5L\nimod\nOld\n.U\x01\xffQ."[..];
    let first = Pickle::load_next(&mut bytes).unwrap();
    assert_eq!(describe(&first, first.root()), "mod.Old('a\nA', -5) {}");
    let second = Pickle::load_next(&mut bytes).unwrap();
    let Some(Node::Persistent(id)) = second.node(second.root()) else { panic!("not an id") };
    assert_eq!((second.node(*id), bytes.len()), (Some(&Node::Bytes(vec![0xff])), 0));
}

#[test]
fn false_lengths_and_endless_nesting_are_refused() {
    let huge = b"\x80\x04]\x8e\xff\xff\xff\xff\xff\xff\xff\xffabc".to_vec();
    for (bytes, cause) in [(huge, "cut off"), (vec![b'('; MAX_DEPTH + 1], "nested")] {
        assert!(Pickle::load(&bytes).unwrap_err().message().contains(cause));
        assert!(load_by_index(&bytes).unwrap_err().message().contains(cause));
    }
}

#[test]
fn a_very_deep_value_loads_and_drops_without_recursion() {
    let bytes = [&b"N"[..], &[0x85; 200_000], b"."].concat();
    let pickle = Pickle::load(&bytes).unwrap();
    assert_eq!(pickle.type_name(pickle.root()), "tuple");
}

proptest! {
    #[test]
    fn written_integers_come_back(wide: Vec<i64>, ids in prop::collection::vec(0..200_000u32, 0..50), any: Vec<u32>) {
        let mut writer = Writer::default();
        writer.protocol(2).list().mark().int_list(&ids).int_list(&any).list().mark();
        for &value in &wide {
            writer.int(value);
        }
        writer.end_items().end_items().stop();
        let items = load_by_index(writer.as_bytes()).unwrap();
        let found: Vec<_> = items.iter().map(|item| item.integers(item.root()).unwrap()).collect();
        let widen = |values: Vec<u32>| values.into_iter().map(i64::from).collect();
        prop_assert_eq!(found, [widen(ids), widen(any), wide]);
    }

    #[test]
    fn damage_gives_a_value_or_a_data_error(protocol in 0..6usize, changes: Vec<(prop::sample::Index, u8)>) {
        let mut bytes = PROTOCOLS[protocol].to_vec();
        for (place, byte) in changes.into_iter().take(3) {
            *place.get_mut(&mut bytes) = byte;
        }
        for error in [Pickle::load(&bytes).err(), load_by_index(&bytes).err()].into_iter().flatten() {
            prop_assert!(matches!(error.kind(), ErrorKind::BadInput | ErrorKind::Unsupported));
        }
    }
}

/// Loads `bytes` as a stream, and folds each instance whose state has a number `n`.
fn load_folding(bytes: &[u8]) -> Result<Pickle> {
    Pickle::load_folding(
        || bytes,
        bytes.len() as u64,
        |pickle, instance| {
            let state = pickle.object(instance).and_then(|(.., object)| object.state);
            let number = state.and_then(|it| pickle.get(it, "n"));
            Ok(if let Some(Value::Int(it)) = number { Some([it as u32, 0, 0]) } else { None })
        },
    )
}

#[test]
fn a_folding_load_keeps_what_it_does_not_fold() -> Result<()> {
    for bytes in PROTOCOLS {
        let pickle = load_folding(bytes)?;
        assert_eq!(describe(&pickle, pickle.root()), EXPECTED);
        assert!((0..bytes.len()).all(|end| load_folding(&bytes[..end]).is_err()));
    }
    Ok(())
}

#[test]
fn folding_frees_nothing_that_is_used_again() -> Result<()> {
    // The list is `[a, b, a, kept, ("new",), kept]`. Both instances hold the string `kept`.
    let bytes = b"](cm\nC\n\x94)\x81\x94}\x94(\x8c\x01n\x94K\x07\x8c\x01s\x94\x8c\x04kept\x94ub\
        h\x00)\x81\x94}\x94(h\x03K\x08h\x04h\x05ubh\x01h\x05\x8c\x03new\x85h\x05e.";
    let pickle = load_folding(bytes)?;
    let (instances, rest) = pickle.items(pickle.root()).unwrap().split_at(3);
    let numbers: Vec<_> = instances.iter().map(|&it| pickle.folded(it).unwrap()[0]).collect();
    assert_eq!(numbers, [7, 8, 7]);
    let rest: Vec<_> = rest.iter().map(|&it| describe(&pickle, it)).collect();
    assert_eq!(rest, ["'kept'", "('new')", "'kept'"]);
    Ok(())
}
