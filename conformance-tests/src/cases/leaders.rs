//! Leader election.

use lock_core::prelude::*;
use tokio::time::sleep;

use crate::Case;

pub async fn candidates_lead_in_turn(case: Case) {
    let [a, b, observer] = case.clients().await;
    let mut watch = observer.watch_leader(case.key("key"));
    let mut seen = async || {
        let leader =
            case.promptly("a change of leader", watch.changed()).await.expect("the watch answers");
        leader.map(|leader| (leader.metadata, leader.token))
    };
    assert_eq!(seen().await, None);

    let first = a.campaign(case.request().metadata("a")).await.expect("the only candidate leads");
    assert_eq!(seen().await, Some(("a".to_owned(), first.token())));
    let resign = async {
        case.until_status(&a, &case.key("key"), "a second candidate", |s| s.waiters.len() == 1)
            .await;
        first.resign().await.expect("a leader can resign");
    };
    let (second, ()) = tokio::join!(b.campaign(case.request().metadata("b")), resign);
    let second = second.expect("the next candidate leads");
    assert_eq!(seen().await, Some(("b".to_owned(), second.token())));
    drop(second);
    assert_eq!(seen().await, None);
}

pub async fn a_campaign_outlasts_an_outage(case: Case) {
    let a = case.client().await;
    a.sever();
    let restore = async {
        sleep(case.scale.lease * 3).await;
        a.restore();
    };
    let campaign =
        case.within(case.scale.lease * 3 + case.expired(), "a leader", a.campaign(case.brief()));
    assert!(
        tokio::join!(campaign, restore).0.expect("an outage does not end a campaign").is_held()
    );
}
