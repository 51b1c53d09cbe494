//! Schemas as earlier releases left them.

#[path = "../../../tests/formats/scene.rs"]
mod scene;

use conformance_tests::{Case, Suite};

use crate::own::{Scratch, execute};

pub fn add_to(suite: Suite) -> Suite {
    suite.with_alone("formats::schema_1_opens_whole", schema_1_opens_whole)
}

async fn schema_1_opens_whole(_: Case) {
    let scratch = Scratch::new("").await;
    execute(&scratch.url, include_str!("../../../tests/formats/0.1.0/postgres.sql")).await;
    let report = include_str!("../../../tests/formats/0.1.0/postgres.txt");
    scene::check(&scratch.connect().await, report).await.expect("the stored locks work");
    scratch.discard().await;
}
