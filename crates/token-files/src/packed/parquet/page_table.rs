//! Locates the pages of a remote file that trainio wrote, so that a pack can be fetched without the
//! rest of its row group.
//!
//! The file has no page index, so pages are found by following their headers, once per column
//! chunk. The result takes about as much memory as that chunk's part of the footer.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parquet::file::page_index::offset_index::PageLocation;
use trainio_core::Result;
use trainio_store::Fetcher;

use super::column::HEADER_BYTES;
use super::page::read_header;

/// The pages of one column in one row group.
#[derive(Default)]
pub(super) struct PageTable {
    pages: OnceLock<Vec<PageLocation>>,
    /// Only one thread may set `pages`, so a forked child never waits on a thread of its parent.
    is_claimed: AtomicBool,
}

impl PageTable {
    pub(super) fn pages(&self) -> Option<&[PageLocation]> {
        self.pages.get().map(Vec::as_slice)
    }

    /// The bytes of the page that holds a row of the group, if the pages are known.
    pub(super) fn page_of(&self, row: u64) -> Option<Range<u64>> {
        page_of(self.pages()?, row)
    }

    /// Finds the pages in `chunk`, which has `num_rows`, and fetches the one that holds `row`.
    /// Damage leaves the table empty, and is reported by the read that meets it.
    pub(super) async fn find_and_fetch(
        &self,
        fetcher: &Fetcher,
        (chunk, num_rows): (Range<u64>, u64),
        row: u64,
    ) -> Result<()> {
        let (mut pages, mut offset, mut first_row) = (Vec::new(), chunk.start, 0);
        while offset < chunk.end && first_row < num_rows {
            let header = fetcher.fetch(offset..chunk.end.min(offset + HEADER_BYTES as u64)).await?;
            let Some((page_bytes, page_rows)) = read_header(&header) else { return Ok(()) };
            pages.push(PageLocation {
                offset: offset as i64,
                compressed_page_size: page_bytes,
                first_row_index: first_row as i64,
            });
            offset += page_bytes as u64;
            first_row += page_rows as u64;
        }
        let Some(page) =
            page_of(&pages, row).filter(|_| (offset, first_row) == (chunk.end, num_rows))
        else {
            return Ok(());
        };
        if !self.is_claimed.swap(true, Relaxed) {
            self.pages.get_or_init(|| pages);
        }
        fetcher.fetch(page).await.map(drop)
    }
}

fn page_of(pages: &[PageLocation], row: u64) -> Option<Range<u64>> {
    let page = pages.iter().rfind(|page| page.first_row_index as u64 <= row)?;
    Some(page.offset as u64..page.offset as u64 + page.compressed_page_size as u64)
}
