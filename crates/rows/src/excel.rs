//! One sheet of an Excel workbook (`.xlsx`), turned into JSON lines in memory.
//!
//! Each row keeps its number as its line. As in a CSV file, every cell is text.

use std::collections::BTreeMap;
use std::io::BufReader;

use calamine::{DataRef, Reader as _, SheetType, SheetVisible, Xlsx, XlsxError};
use trainio_core::display::{excerpt, names};
use trainio_core::{Error, Result, catch_panic};
use trainio_store::{OpenFile, Reader};

use crate::json::write_string;

/// Shared strings let a small workbook stand for any amount of text.
const MAX_SHEET_BYTES: usize = 2 << 30;
/// Excel's own limit.
const MAX_ROWS: u32 = 1 << 20;

type Workbook = Xlsx<BufReader<Reader>>;
/// The filled cells of a row by column. `None` is an error such as `#N/A`, or a formula without a
/// stored result.
type Cells = BTreeMap<u32, Option<String>>;

/// Checks that the sheet to read can be told.
pub(crate) fn check(file: &OpenFile, wanted: Option<&str>) -> Result<()> {
    open(file, wanted).map(drop)
}

/// The rows of the sheet called `wanted`, or else of the only one with data.
pub(crate) fn to_lines(file: &OpenFile, wanted: Option<&str>) -> Result<Vec<u8>> {
    let (mut workbook, sheet) = open(file, wanted)?;
    let rows = guarded(|| read_rows(&mut workbook, &sheet, usize::MAX));
    rows.and_then(lines_of).map_err(|it| it.at(format!("{}, sheet `{sheet}`", file.location())))
}

fn open(file: &OpenFile, wanted: Option<&str>) -> Result<(Workbook, String)> {
    let choose = || {
        let mut workbook = guarded(|| Xlsx::new(BufReader::new(file.reader(0..u64::MAX))))?;
        let mut sheets = workbook.sheets_metadata().to_vec();
        sheets.retain(|sheet| sheet.typ == SheetType::WorkSheet);
        let all = names(sheets.iter().map(|sheet| &sheet.name));
        let mut found = Vec::new();
        for sheet in sheets {
            let is_candidate = match wanted {
                Some(name) => sheet.name.to_lowercase() == name.to_lowercase(),
                None if sheet.visible != SheetVisible::Visible => false,
                None => !guarded(|| read_rows(&mut workbook, &sheet.name, 0))?.is_empty(),
            };
            found.extend(is_candidate.then_some(sheet.name));
        }
        let message = match (&found[..], wanted) {
            ([sheet], _) => return Ok((workbook, sheet.clone())),
            (_, Some(name)) => format!("there is no sheet `{}`; found {all}", excerpt(name)),
            ([], None) => format!("no visible sheet has data; found {all}"),
            (_, None) => format!("there are several sheets with data: {}", names(&found)),
        };
        Err(Error::bad_input(message).with_hint("choose one with `--sheet`"))
    };
    choose().map_err(|error| error.at(file.location()))
}

fn guarded<T>(read: impl FnOnce() -> Result<T, XlsxError>) -> Result<T> {
    let cause = match catch_panic(read) {
        Some(Ok(value)) => return Ok(value),
        Some(Err(cause)) => cause.to_string(),
        None => "its parts contradict each other".to_owned(),
    };
    Err(Error::bad_input(format!("cannot read the workbook: {cause}"))
        .with_hint("copy it again, or save it as .xlsx or CSV"))
}

/// The rows that are not empty, by their number from 0. It stops after more than `max_cells`.
fn read_rows(
    workbook: &mut Workbook,
    sheet: &str,
    max_cells: usize,
) -> Result<BTreeMap<u32, Cells>, XlsxError> {
    let (mut cells, mut rows) = (workbook.worksheet_cells_reader(sheet)?, BTreeMap::new());
    let (mut num_cells, mut num_bytes) = (0, 0);
    while num_cells <= max_cells
        && let Some(cell) = cells.next_cell_with_formula()?
    {
        let text = match cell.value {
            DataRef::Empty if cell.formula.is_some() => None,
            value => text_of(value),
        };
        num_bytes += text.as_ref().map_or(0, String::len);
        if num_bytes > MAX_SHEET_BYTES || cell.pos.0 >= MAX_ROWS {
            return Err(XlsxError::Unexpected("a sheet has over 2 GiB of text or too many rows"));
        } else if text.as_deref() != Some("") {
            rows.entry(cell.pos.0).or_insert_with(Cells::new).insert(cell.pos.1, text);
            num_cells += 1;
        }
    }
    Ok(rows)
}

fn text_of(value: DataRef<'_>) -> Option<String> {
    Some(match value {
        DataRef::Error(_) => return None,
        DataRef::Empty => String::new(),
        DataRef::SharedString(text) => text.to_owned(),
        DataRef::String(text) | DataRef::DateTimeIso(text) | DataRef::DurationIso(text) => text,
        DataRef::Bool(is_true) => if is_true { "TRUE" } else { "FALSE" }.to_owned(),
        DataRef::Int(number) => number.to_string(),
        DataRef::Float(number) if number.fract() == 0.0 && number.abs() < 1e16 => {
            number.to_string()
        }
        // Excel shows 15 digits, so the sum of 0.1 and 0.2 is 0.3.
        DataRef::Float(number) => format!("{number:.14e}").parse::<f64>().ok()?.to_string(),
        DataRef::DateTime(time) if time.is_duration() || time.as_f64() < 1.0 => {
            let seconds = (time.as_f64().abs() * 86_400.0).round() as i64;
            let sign = if time.as_f64() < 0.0 { "-" } else { "" };
            format!("{sign}{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)
        }
        DataRef::DateTime(time) => match time.to_ymd_hms_milli() {
            (year, month, day, 0, 0, 0, _) => format!("{year}-{month:02}-{day:02}"),
            (year, month, day, hour, minute, second, _) => {
                format!("{year}-{month:02}-{day:02} {hour:02}:{minute:02}:{second:02}")
            }
        },
    })
}

fn lines_of(mut rows: BTreeMap<u32, Cells>) -> Result<Vec<u8>> {
    // A title is a lone cell above a wider table. A lone cell further right is the name of the one
    // column beside pandas' index.
    let first_column = rows.values().filter_map(|cells| cells.keys().next()).min().copied();
    let is_title = |cells: &Cells| cells.len() == 1 && cells.keys().next().copied() == first_column;
    let is_wide =
        rows.values().take(20).filter(|cells| cells.len() > 1).count() * 2 >= rows.len().min(20);
    let mut header = Cells::new();
    while let Some((_, cells)) = rows.pop_first() {
        header = cells;
        if !(is_wide && is_title(&header)) {
            break;
        }
    }
    let named = header.iter().filter_map(|(&column, name)| Some((column, name.as_deref()?.trim())));
    let columns: Vec<_> = named.filter(|(_, name)| !name.is_empty()).collect();
    let mut sorted: Vec<_> = columns.iter().map(|(_, name)| name).collect();
    sorted.sort_unstable();
    if let Some(pair) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
        let message = format!("the header has two columns named `{}`", excerpt(pair[0]));
        return Err(Error::bad_input(message).with_hint("rename one of them"));
    }

    let (mut text, mut num_lines) = (Vec::new(), 0);
    for (number, cells) in rows {
        let is_repeated_header = columns.len() > 1 && cells == header;
        if is_repeated_header || columns.iter().all(|(column, _)| !cells.contains_key(column)) {
            continue;
        }
        text.resize(text.len() + (number - num_lines) as usize, b'\n');
        for (at, (column, name)) in columns.iter().enumerate() {
            text.push(if at == 0 { b'{' } else { b',' });
            write_string(name, &mut text);
            text.push(b':');
            match cells.get(column).map_or(Some(""), Option::as_deref) {
                Some(cell) => write_string(cell, &mut text),
                None => text.extend(b"NaN"),
            }
        }
        text.extend(b"}\n");
        num_lines = number + 1;
        if text.len() > MAX_SHEET_BYTES {
            return Err(
                Error::unsupported("the sheet has over 2 GiB of text").with_hint("save it as CSV")
            );
        }
    }
    Ok(text)
}
