//! The history, on a fake clock.

use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};

use super::*;
use crate::limit::Time;

const DAY: u64 = 86_400;

/// So many seconds after midnight on 1 March 2027.
fn at(second: u64) -> Time {
    Time::from_secs(1_803_859_200 + second)
}

/// One second's traffic on the route `shop`: 5 requests of returning visitors, and `refused` of one address.
fn second(refused: u64) -> Totals {
    let mut totals = Totals {
        requests: refused + 5,
        refused,
        peak: refused + 5,
        ..Totals::default()
    };
    totals.routes.add("shop", [refused + 5, refused, 0].into());
    totals
        .classes
        .add("returning", [5, refused.min(1), 0].into());
    let addresses = totals.clients.entry("ip".into()).or_default();
    addresses.add("192.0.2.1", [refused, refused, 0].into());
    totals
}

fn run(history: &History, seconds: std::ops::Range<u64>, refused: impl Fn(u64) -> u64) {
    seconds.for_each(|now| history.observe(second(refused(now)), at(now + 1)));
}

fn all(until: u64) -> Span {
    Span::kept(Time::EPOCH, at(until), at(until))
}

fn events(history: &History, until: u64) -> Vec<Value> {
    let (events, _) = history.events(all(until), |_| true, usize::MAX).unwrap();
    events.iter().map(|event| json!(event)).collect()
}

fn event(kind: EventType, number: u64) -> Event {
    Event::new(kind, String::new(), json!({ "number": number }), at(0))
}

fn lockout(id: u64, until: u64) -> LimitNotice {
    serde_json::from_value(json!({
        "id": id, "kind": "lockout", "limit": "scanners", "subject": id, "key": "<!channel>`", "numbers": [0, 0, 0, 0],
        "capacity": 1, "unit": "requests", "used": 1, "until": at(until).as_secs(), "has_end": true,
        "is_sold": false,
    }))
    .unwrap()
}

fn size_of(folder: &Path) -> u64 {
    let files = std::fs::read_dir(folder.join("history")).unwrap();
    files
        .map(|file| file.unwrap().metadata().unwrap().len())
        .sum()
}

#[test]
fn a_flood_gives_two_events_with_its_size_and_none_of_the_traffic_around_it() {
    let history = History::default();
    run(&history, 0..1_000, |now| {
        if (100..400).contains(&now) { 500 } else { 0 }
    });
    let [began, ended] = &events(&history, 1_000)[..] else {
        panic!("two events are expected")
    };
    assert_eq!(
        [&began["type"], &ended["type"]],
        ["flood_began", "flood_ended"]
    );
    assert_eq!(
        [&ended["began"], &ended["ended"]],
        ["2027-03-01T00:01:40Z", "2027-03-01T00:06:40Z"]
    );
    assert_eq!(
        ["seconds", "requests", "refused", "peak_per_second"].map(|name| &ended[name]),
        [300, 151_500, 150_000, 505]
    );
    assert_eq!(
        ended["clients"]["ip"][0],
        json!({ "name": "192.0.2.1", "requests": 150_000, "refused": 150_000 })
    );
    assert_eq!(ended["routes"][0]["name"], "shop");
    assert!(
        ended["text"]
            .as_str()
            .unwrap()
            .ends_with("returning visitors served: 80%.")
    );
}

#[test]
fn a_day_of_pulses_is_a_few_floods_and_a_busy_site_has_none() {
    let history = History::default();
    run(&history, 0..DAY, |now| if now % 200 < 5 { 500 } else { 0 });
    assert_eq!(events(&history, DAY).len(), 5);

    let history = History::default();
    for now in 0..100 {
        let requests = 10_000;
        history.observe(
            Totals {
                requests,
                ..second(500)
            },
            at(now),
        );
    }
    assert!(events(&history, 100).is_empty());
}

#[test]
fn the_size_does_not_grow_with_the_clients_and_long_names_crowd_out_no_address() {
    let folder = tempfile::tempdir().unwrap();
    let history = History::default();
    for now in 0..60 {
        let mut totals = second(3);
        for number in now * 300..(now + 1) * 300 {
            for (kind, padding) in [("ip", 0), ("path", 120), ("user_agent", 120), ("host", 120)] {
                let name = format!("{number}{}", "\u{1}".repeat(padding));
                totals
                    .clients
                    .entry(kind.into())
                    .or_default()
                    .add(&name, [1, 0, 0].into());
            }
        }
        history.observe(totals, at(now + 1));
    }
    history.store_all(Some(folder.path()), at(60));
    assert!(
        (1_000..3_200).contains(&size_of(folder.path())),
        "{}",
        size_of(folder.path())
    );
    let totals = history.traffic(all(60)).unwrap().totals;
    let addresses = totals.clients["ip"].sorted();
    assert_eq!(
        (addresses.len(), addresses[0]),
        (10, ("192.0.2.1", [180, 180, 0].into()))
    );
}

#[test]
fn a_span_adds_up_its_minutes_and_a_week_is_kept() {
    let folder = tempfile::tempdir().unwrap();
    let history = History::default();
    for day in 0..10 {
        run(&history, day * DAY..day * DAY + 180, |_| 1);
        history.store_all(Some(folder.path()), at(day * DAY + 180));
    }
    let now = 9 * DAY + 180;
    assert_eq!(
        std::fs::read_dir(folder.path().join("history"))
            .unwrap()
            .count(),
        8
    );
    let week = history.traffic(all(now)).unwrap();
    assert_eq!(
        (week.totals.refused, week.step),
        (7 * 180, Duration::from_secs(3_600))
    );
    assert_eq!(
        week.points.iter().map(|point| point.refused).sum::<u64>(),
        7 * 180
    );
    let minute = Span::kept(at(8 * DAY + 60), at(8 * DAY + 120), at(now));
    assert_eq!(history.traffic(minute).unwrap().totals.requests, 360);
}

#[test]
fn a_flood_and_unsent_events_go_on_in_the_next_process() {
    for (has_folder, is_upgrade) in [(true, false), (true, true), (false, true)] {
        let folder = tempfile::tempdir().unwrap();
        let state_dir = has_folder.then(|| folder.path());
        let [old, new] = [(); 2].map(|()| History::default());
        for history in [&old, &new] {
            history.send_types(vec![EventType::FloodBegan]);
        }
        run(&old, 0..90, |_| 500);
        old.store(state_dir, at(90));
        if is_upgrade {
            new.restore(state_dir, true, at(90));
            old.hand_over(state_dir, at(90), |part| new.adopt(&part));
            assert!(old.next_to_send().is_none());
        } else {
            old.store_all(state_dir, at(90));
            new.restore(state_dir, false, at(90));
        }
        run(&new, 90..300, |now| if now < 100 { 500 } else { 0 });
        let events = events(&new, 300);
        assert_eq!((events.len(), &events[1]["refused"]), (2, &json!(50_000)));
        assert_eq!(new.traffic(all(300)).unwrap().totals.refused, 50_000);
        assert_eq!(
            (
                new.next_to_send().unwrap().id.as_str(),
                new.outbox_counts().0
            ),
            (events[0]["id"].as_str().unwrap(), 1)
        );
    }
}

#[test]
fn a_torn_line_and_a_failing_disk_lose_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let (state_dir, inner) = (Some(folder.path()), folder.path().join("history"));
    let history = History::default();
    std::fs::write(&inner, "in the way").unwrap();
    history.report(event(EventType::Block, 1), at(1));
    history.store(state_dir, at(1));
    assert_eq!(
        (history.problems(at(1)).len(), events(&history, 1).len()),
        (1, 1)
    );

    std::fs::remove_file(&inner).unwrap();
    std::fs::create_dir(&inner).unwrap();
    std::fs::write(inner.join("2027-03-01.events.v1.jsonl"), b"{\"id\":\"\xff").unwrap();
    history.store(state_dir, at(2));
    let next = History::default();
    next.restore(state_dir, false, at(2));
    assert_eq!(
        (history.problems(at(2)).len(), events(&next, 2).len()),
        (0, 1)
    );
}

#[test]
fn a_night_of_lockouts_gives_few_events_which_count_the_others() {
    let history = History::default();
    let (flood, night) = (8 * 3_600, 9 * 3_600);
    for now in 0..night {
        history.observe(second(if now < flood { 500 } else { 0 }), at(now + 1));
        // Each address is noticed twice.
        let notice = lockout(now / 2, now / 2 * 2 + 3_600);
        if now < flood && history.is_news(&notice, at(now)) {
            history.report_notice(&notice, at(now + 1));
        }
    }
    let lockouts: Vec<Value> = events(&history, night)
        .into_iter()
        .filter(|event| event["type"] == "lockout")
        .collect();
    let omitted: u64 = lockouts
        .iter()
        .filter_map(|event| event["omitted"].as_u64())
        .sum();
    assert!(lockouts.len() < 60, "{}", lockouts.len());
    assert_eq!(lockouts.len() as u64 + omitted, flood / 2);
    assert!(
        lockouts[0]["text"]
            .as_str()
            .unwrap()
            .contains("`‹!channel›'`")
    );
}

#[test]
fn the_outbox_drops_its_oldest_at_the_cap_and_a_full_day_keeps_room_for_rare_events() {
    let history = History::default();
    history.send_types(vec![EventType::QuotaSpent]);
    for number in 0..25_000 {
        history.report(event(EventType::QuotaSpent, number), at(1));
    }
    history.report(event(EventType::ServerDown, 0), at(1));
    assert_eq!(history.outbox_counts(), (10_000, 15_000));
    assert_eq!(history.next_to_send().unwrap().details["number"], 15_000);
    assert_eq!(history.problems(at(1)).len(), 2);
    let (newest, has_older) = history.events(all(2), |_| true, 1).unwrap();
    assert_eq!((newest[0].kind.as_str(), has_older), ("server_down", true));
}

#[test]
fn at_their_caps_new_notices_are_left_out_and_the_reports_that_expire_first_are_forgotten() {
    let mut pending = super::pending::Pending::default();
    pending.add_notices((0..20_001).map(|id| lockout(id, 60)).collect());
    let last = pending.notices.last().unwrap();
    assert_eq!((pending.notices.len(), last.id), (20_000, 19_999));

    (0..200_000).for_each(|id| pending.remember(id, id));
    assert_eq!(pending.reported.len(), 200_000);
    pending.remember(200_000, 200_000);
    assert_eq!(pending.reported.len(), 180_001);
    assert_eq!(pending.reported.keys().min(), Some(&20_000));
}

#[test]
fn version_1_of_the_files_still_opens() {
    let folder = tempfile::tempdir().unwrap();
    let (samples, inner) = (
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/stored-history"),
        folder.path().join("history"),
    );
    std::fs::create_dir(&inner).unwrap();
    for file in std::fs::read_dir(samples).unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), inner.join(file.file_name())).unwrap();
    }
    let wall = crate::units::parse_moment("2026-12-31T10:09:00Z").unwrap();
    let history = History::default();
    history.send_types(vec![EventType::Block]);
    history.restore(Some(folder.path()), false, wall);

    let span = Span::kept(Time::EPOCH, wall, wall);
    let totals = history.traffic(span).unwrap().totals;
    assert_eq!(
        totals.clients["ip"].sorted()[0],
        ("127.0.0.9", [200, 180, 0].into())
    );
    assert_eq!(
        (
            totals.requests,
            history.events(span, |_| true, 99).unwrap().0.len()
        ),
        (209, 7)
    );
    assert_eq!(
        (history.outbox_counts().0, history.servers_down().len()),
        (3, 1)
    );
    assert_eq!(history.flood().unwrap()["refused"], 180);
}
