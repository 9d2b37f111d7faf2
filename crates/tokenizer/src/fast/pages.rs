//! Memory for a large table that is read at random.

use std::alloc::{Layout, handle_alloc_error};
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::Zeroable;
use memmap2::{MmapMut, MmapRaw};

/// A slice of zeros, in huge pages where the system has them. With small pages most lookups also
/// miss the TLB. Memory is taken only once it is written.
pub(super) struct Pages<T> {
    memory: MmapRaw,
    items: PhantomData<T>,
}

impl<T: Zeroable> Pages<T> {
    pub(super) fn new(len: usize) -> Self {
        const { assert!(align_of::<T>() <= 4096 && size_of::<T>() > 0) };
        let memory = MmapMut::map_anon(len * size_of::<T>())
            .unwrap_or_else(|_| handle_alloc_error(Layout::new::<T>()));
        #[cfg(target_os = "linux")]
        let _ = memory.advise(memmap2::Advice::HugePage);
        Self { memory: memory.into(), items: PhantomData }
    }
}

impl<T> Deref for Pages<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        let (start, len) = (self.memory.as_ptr().cast(), self.memory.len() / size_of::<T>());
        // SAFETY: only `self` can reach the mapping. It starts at a page, which is aligned for `T`,
        // and `new` made sure that the zeros which it began with are valid values of `T`.
        unsafe { std::slice::from_raw_parts(start, len) }
    }
}

impl<T> DerefMut for Pages<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        let (start, len) = (self.memory.as_mut_ptr().cast(), self.memory.len() / size_of::<T>());
        // SAFETY: as for `deref`, and the borrow of `self` is exclusive.
        unsafe { std::slice::from_raw_parts_mut(start, len) }
    }
}
