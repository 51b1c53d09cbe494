//! URLs and the statements that they lead to. No server is needed.

use lock_cassandra::CassandraConfig;
use lock_core::Error;

#[test]
fn names_are_read_as_cql_reads_them_and_quoted() {
    let ddl = |url| CassandraConfig::from_url(url).unwrap().ddl();
    assert!(ddl(" Scylla://a, b:9142/Shop/ ").contains(r#" "shop"."fairlock" ("#));
    assert!(ddl(r#"cassandra://[::1]/"Shop"?table=select"#).contains(r#" "Shop"."select" ("#));
    assert!(!ddl("cassandra://a/shop?create=TABLE").contains("KEYSPACE"));
    assert!(ddl("cassandra://a/shop?create=keyspace&replication=3").contains("_factor': 3}"));
    let two = ddl("cassandra://a/shop?create=keyspace&replication=east:3, it's:2");
    assert!(two.contains("'east': 3, 'it''s': 2}"), "{two}");
}

#[test]
fn a_bad_url_is_explained_without_its_password() {
    for (rest, cause) in [
        ("a", "no keyspace"),
        ("a,/shop", "host"),
        ("a/shop;drop", "keyspace name"),
        ("a/shop?table=a\"b", "table name"),
        ("a/shop?cassandra_sync=", "table name"),
        ("a/shop?create=yes", "none, table or keyspace"),
        ("a/shop?create=keyspace", "replication=3"),
        ("a/shop?replication=3", "create=keyspace"),
        ("a/shop?create=keyspace&replication=0", "1 to 255"),
        ("a/shop?create=keyspace&replication=3,east:3", "1 to 255"),
        ("a/shop?clock_skew=2h", "at most 1h"),
        ("a/shop?tls_cert=a.pem", "tls_key"),
        ("a/shop?tls=false&tls_ca=a.pem", "tls=false"),
        (
            "a/shop?tls_ca=absent.pem",
            if cfg!(feature = "tls") { "absent" } else { "cassandra-tls" },
        ),
        ("a/shop?consistency=one", "unknown option"),
    ] {
        let refused = CassandraConfig::from_url(&format!("cassandra://app:secret@{rest}"));
        let Err(Error::Invalid(why)) = refused else { panic!("{rest} gave {refused:?}") };
        assert!(why.contains(cause) && !why.contains("secret"), "{rest} gave {why}");
    }
    let config = CassandraConfig::from_url("cassandra://app:secret@a/shop").unwrap();
    assert!(!format!("{config:?}").contains("secret"));
}
