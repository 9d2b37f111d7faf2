//! The ways to read a pickle: whole, folded, as a stream, and item by item.

#![no_main]

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use trainio_core::Result;
use trainio_fuzz::{attempt, mutate, samples, start};
use trainio_pickle::{ListIndex, Op, OpReader, Pickle, Writer};

fuzz_target!(init: start("pickle", seeds), |bytes: &[u8]| attempt(|_| read(bytes)));
fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate::with(mutate::pickle, (data, size, max_size, seed))
});

fn seeds() -> Result<Vec<Vec<u8>>> {
    let [mut list, mut objects] = <[Writer; 2]>::default();
    list.protocol(2).list().mark().dict().mark().str("ids").int_list(&[7, 70_000]);
    list.str("mask").bool_list([true, false]).end_entries();
    samples::numpy_array(&mut list).float(1.0).end_items().big_int(&[1; 9]).append();
    objects.protocol(4).instance("module", "Class").mark().none().bytes(b"id").persistent();
    objects.end_tuple().set_state().int(-1).discard();
    Ok([list, objects].map(|mut writer| writer.stop().as_bytes().to_vec()).into())
}

fn read(bytes: &[u8]) -> Result<()> {
    let stream = || OpReader::new(bytes, bytes.len() as u64);
    let mut rest = bytes;
    if let Ok(pickle) = Pickle::load_next(&mut rest) {
        look_at(&pickle);
        let mut ops = stream();
        while ops.next_op().expect("what loads also streams") != Op::Stop {}
        assert_eq!(ops.offset() as usize, bytes.len() - rest.len());
    }
    let fold =
        |pickle: &Pickle, it| Ok(pickle.object(it).and_then(|it| it.2.state).map(|_| [0; 3]));
    Pickle::load_folding(|| bytes, bytes.len() as u64, fold).iter().for_each(look_at);
    Pickle::load_fragment(bytes).iter().for_each(look_at);
    let index = ListIndex::scan(stream())?;
    for number in 0..index.num_items().min(64) {
        let item = index.load(number, &|at| Ok(bytes[at.start as usize..at.end as usize].into()));
        item.iter().for_each(look_at);
    }
    Ok(())
}

fn look_at(pickle: &Pickle) {
    let root = pickle.root();
    let items = pickle.items(root).unwrap_or_default().iter().copied();
    let entries = pickle.entries(root).unwrap_or_default().iter().map(|entry| entry.1);
    for value in items.chain(entries).take(16).chain([root]) {
        let _ = (pickle.integers(value), pickle.array(value), pickle.raw_bytes(value));
    }
}
