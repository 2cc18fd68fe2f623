//! Stored usage on a fake clock.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::Path;

use super::day_file::Format;
use super::day_totals::Accounts;
use super::folder::Folder;
use super::report_groups::Groups;
use super::*;
use crate::store::tests::runtime;
use crate::store::usage_rows::{Labels, OTHERS, Row, Selection};

const TODAY: Day = 20_000;

fn noon(day: Day) -> Time {
    Time::from_secs(u64::from(day) * 86_400 + 43_200)
}

fn requests(requests: u64) -> Totals {
    Totals {
        requests,
        ..Totals::default()
    }
}

fn ledger_in(folder: &Path) -> Ledger {
    let ledger = Ledger::default();
    ledger.configure(Some(UsageStorage {
        days: 400,
        folder: Some(folder.to_owned()),
        redis: None,
    }));
    ledger
}

fn entry<'a>(tenant: &'a str, model: &'a str) -> Entry<'a> {
    Entry {
        payers: [None, Some(tenant), None],
        route: "chat",
        model: Some(model),
        totals: requests(1),
    }
}

fn query(by: &str) -> Query {
    Query {
        by: Column::list(Some(by), None).unwrap(),
        only: None,
        days: 0..=TODAY,
        is_daily: false,
        tenants_of_keys: Default::default(),
    }
}

/// The requests of each row, by its columns with commas between them.
async fn report(ledger: &Ledger, by: &str) -> BTreeMap<String, u64> {
    let mut report = ledger.report(query(by), noon(TODAY)).await.unwrap();
    let mut sums = BTreeMap::new();
    while let Some(rows) = report.step().await.unwrap() {
        sums.extend(
            rows.iter()
                .map(|row| (row.key.join(","), row.totals.requests)),
        );
    }
    sums
}

fn tenant_row(name: &str, count: u64) -> Row<'_> {
    Row {
        payer: Payer::Tenant,
        name,
        labels: Labels::default(),
        totals: requests(count),
    }
}

/// The tenant `tN` has made N requests.
fn tenants(count: u64) -> Accounts {
    let mut accounts = Accounts::default();
    for number in 0..count {
        accounts.add(tenant_row(&format!("t{number}"), number), 0);
    }
    accounts
}

fn stored_requests(folder: Folder<'_>, format: Format, name: &str) -> u64 {
    let selection = Selection {
        payer: Payer::Tenant,
        name: Some(name.to_owned()),
    };
    let (file, mut sum) = (folder.open(TODAY, format).unwrap().unwrap(), 0);
    file.read(&selection, &mut |row| sum += row.totals.requests)
        .unwrap();
    sum
}

#[test]
fn invented_models_are_capped_for_their_payer_alone_also_across_restarts() {
    let scratch = tempfile::tempdir().unwrap();
    runtime().block_on(async {
        for round in 0..3 {
            let ledger = ledger_in(scratch.path());
            for number in 0..40 {
                let model = format!("{round}-{number}-{}", "é".repeat(500));
                ledger.add(entry("noisy", &model), noon(TODAY));
            }
            ledger.add(entry("quiet", &format!("big-{round}")), noon(TODAY));
            ledger.store(noon(TODAY)).await.unwrap();
        }
        let rows = report(&ledger_in(scratch.path()), "tenant,model").await;
        assert_eq!(rows.len(), 50 + 1 + 3);
        assert_eq!(
            [rows[&format!("noisy,{OTHERS}")], rows["quiet,big-2"]],
            [70, 1]
        );
        assert!(rows.keys().all(|key| key.len() <= "noisy,".len() + 128));
    });
}

#[test]
fn each_request_is_in_a_report_by_route_once_whoever_pays() {
    let scratch = tempfile::tempdir().unwrap();
    let ledger = ledger_in(scratch.path());
    for payers in [
        [Some("k"), Some("acme"), Some("ada")],
        [None, None, Some("bob")],
        [None; 3],
    ] {
        ledger.add(
            Entry {
                payers,
                ..entry("", "big")
            },
            noon(TODAY),
        );
    }
    runtime().block_on(async {
        assert_eq!(
            report(&ledger, "route").await,
            [("chat".to_owned(), 2)].into()
        );
        assert_eq!(
            report(&ledger, "tenant").await,
            [("acme".to_owned(), 1)].into()
        );
        let users = [("acme,ada".to_owned(), 1), (",bob".to_owned(), 1)];
        assert_eq!(report(&ledger, "tenant,user").await, users.into());
    });
}

#[test]
fn compaction_keeps_totals_and_versions_through_a_torn_line_and_a_late_append() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = Folder(scratch.path());
    let open = || folder.open(TODAY, Format::V2).unwrap().unwrap();
    folder.append(TODAY, &tenants(1_000)).unwrap();
    let path = scratch.path().join(format!("{}.v2.jsonl", date_of(TODAY)));
    let mut file = fs::OpenOptions::new().append(true).open(path).unwrap();
    file.write_all(b"\n[\"tenant\",\"t7\",\"\",\"\",\"\",[9")
        .unwrap();
    folder.append(TODAY, &tenants(1_000)).unwrap();
    let snapshot = open();
    folder.append(TODAY, &tenants(10)).unwrap();
    let before = open();

    folder.compact(TODAY, &snapshot).unwrap();
    assert_eq!(open().version(), before.version());
    assert!(open().length < before.length * 2 / 3);
    // A second process that compacts the same snapshot must not drop what is appended meanwhile.
    folder.append(TODAY, &tenants(10)).unwrap();
    folder.compact(TODAY, &snapshot).unwrap();
    for number in 0..1_000 {
        let times = if number < 10 { 4 } else { 2 };
        assert_eq!(
            stored_requests(folder, Format::V2, &format!("t{number}")),
            times * number
        );
    }
    assert_eq!(stored_requests(folder, Format::V2, "t5x"), 0);
}

#[test]
fn a_sorted_version_1_file_is_still_version_1() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = Folder(scratch.path());
    let path = scratch.path().join(format!("{}.jsonl", date_of(TODAY)));
    let rows = "\n[\"tenant\",\"b\",[1,2,3,4,5]]\n[\"tenant\",\"a\",[1,0,0,0,0]]";
    fs::write(&path, format!("{{\"version\":1,\"summed\":0}}{rows}{rows}")).unwrap();
    folder
        .compact(TODAY, &folder.open(TODAY, Format::V1).unwrap().unwrap())
        .unwrap();
    let text = fs::read_to_string(path).unwrap();
    assert!(text.starts_with("{\"version\":1,"));
    assert!(text.ends_with("}\n[\"tenant\",\"a\",[2,0,0,0,0]]\n[\"tenant\",\"b\",[2,4,6,8,10]]"));
    assert_eq!(stored_requests(folder, Format::V1, "b"), 2);
}

#[test]
fn old_days_are_removed_but_not_by_a_clock_that_is_far_ahead() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = Folder(scratch.path());
    let kept = || [100, 101, 102, 103].map(|day| folder.open(day, Format::V2).unwrap().is_some());
    (100..104).for_each(|day| folder.append(day, &tenants(1)).unwrap());
    folder.prune(9_000, 30).unwrap();
    assert_eq!(kept(), [true; 4]);
    folder.prune(103, 2).unwrap();
    assert_eq!(kept(), [false, true, true, true]);
}

#[test]
fn groups_that_do_not_fit_are_summed_exactly_in_further_passes() {
    let (query, accounts) = (Arc::new(query("tenant")), tenants(500));
    let (mut sums, mut after, mut passes) = (Vec::new(), None, 0);
    while passes == 0 || after.is_some() {
        let mut groups = Groups::new(query.clone(), after, 10_000);
        accounts
            .rows()
            .chain(accounts.rows())
            .for_each(|row| groups.add(row));
        let found;
        (found, after) = groups.finish();
        sums.extend(
            found
                .into_iter()
                .map(|(key, totals)| (key.concat(), totals.requests)),
        );
        passes += 1;
    }
    let mut wanted: Vec<_> = (0..500)
        .map(|number| (format!("t{number}"), 2 * number))
        .collect();
    wanted.sort();
    assert_eq!(sums, wanted);
    assert!(passes > 5);
}

#[test]
fn a_period_counts_each_request_once_as_it_is_stored_and_as_days_turn() {
    let scratch = tempfile::tempdir().unwrap();
    let ledger = ledger_in(scratch.path());
    runtime().block_on(async {
        for (day, wanted) in (TODAY..).zip(1..=3) {
            let wall = noon(day);
            let read = || ledger.period(Payer::Tenant, "acme", TODAY, wall);
            ledger.add(entry("acme", "big"), wall);
            assert_eq!(read().await, Ok(requests(wanted)));
            ledger.store(wall).await.unwrap();
            assert_eq!(read().await, Ok(requests(wanted)));
            assert_eq!(
                ledger.totals_of(Payer::Tenant, "acme", wall).await,
                Ok(requests(wanted))
            );
        }
    });
}

#[test]
fn past_the_caps_on_rows_the_labels_and_then_the_name_are_lost_but_no_request() {
    let mut accounts = Accounts::default();
    for (name, route, other_rows) in [
        ("first", "a", 999_999),
        ("second", "a", 999_999),
        ("third", "a", 1_999_997),
        ("fourth", "a", 1_999_997),
        ("first", "a", 20_000_000),
        ("first", "b", 20_000_000),
    ] {
        let mut row = tenant_row(name, 1);
        row.labels.route = route;
        accounts.add_capped(row, None, other_rows);
    }
    let rows: BTreeMap<_, _> = accounts
        .rows()
        .map(|row| ((row.name, row.labels.route), row.totals.requests))
        .collect();
    let expected = [
        (("first", "a"), 2),
        (("first", OTHERS), 1),
        (("second", OTHERS), 1),
        (("third", OTHERS), 1),
        ((OTHERS, OTHERS), 1),
    ];
    assert_eq!(rows, BTreeMap::from(expected));
}

#[test]
fn a_third_report_waits_for_one_of_two_but_a_customers_lookup_does_not() {
    let scratch = tempfile::tempdir().unwrap();
    let ledger = ledger_in(scratch.path());
    ledger.add(entry("acme", "big"), noon(TODAY));
    runtime().block_on(async {
        let open = || ledger.report(query("tenant"), noon(TODAY));
        let (first, _second) = (open().await.unwrap(), open().await.unwrap());
        let mut third = std::pin::pin!(open());
        let lookup = ledger.period(Payer::Tenant, "acme", TODAY, noon(TODAY));
        tokio::select! {
            biased;
            _ = &mut third => panic!("three reports are running"),
            totals = lookup => assert_eq!(totals, Ok(requests(1))),
        }
        assert_eq!(ledger.reports.available_permits(), 0);
        drop(first);
        assert!(third.await.is_ok());
    });
}
