//! What an unpaired peer gets: no answer worth having, and little of anything.

use futures::future::join_all;
use slotmesh_proto::v1::{
    mesh_refusal,
    mesh_request::{Farewell, Join, Kind, Watch},
};
use slotmesh_tests::peer::{MESH, Peer};

use super::*;

on_both_transports!(
    a_stranger_has_few_connections_streams_and_bytes,
    a_crowd_of_strangers_keeps_no_partner_out
);

#[tokio::test]
async fn a_stranger_starts_nothing_and_learns_no_name() {
    let scratch = Scratch::new();
    let record = scratch.record();
    let (owner, guest) =
        paired(&["--record", &record.path], "warm = 0", &["--service", "fx"]).await;
    owner.cli(&["invite", "expected", "--service", "fx"]).await;
    let probes = record.starts();

    let stranger = Peer::random();
    let connection = stranger.connect(&owner).await;
    let guess = Join { secret: "a guess".into(), addresses: Vec::new() };
    let refusals = [
        connection.open("fx").await.unwrap_err(),
        connection.open("absent").await.unwrap_err(),
        connection.open("../bad name").await.unwrap_err(),
        connection.ask(Kind::Watch(Watch {})).await.unwrap_err(),
        connection.ask(Kind::Join(guess)).await.unwrap_err(),
    ];
    assert!(
        refusals.iter().all(|r| r.kind() == mesh_refusal::Kind::Unauthenticated),
        "{refusals:?}"
    );
    assert!(refusals[..4].iter().all(|refusal| *refusal == refusals[0]), "{refusals:?}");
    assert!(refusals.iter().all(|refusal| !refusal.message.contains("fx")), "{refusals:?}");
    connection.ask(Kind::Farewell(Farewell {})).await.unwrap();

    assert_eq!(record.starts(), probes);
    assert_contains!(owner.cli(&["audit"]).await, format!("peer:{}", stranger.id()));
    guest.session("owner/fx").await.assert_works().await;
}

#[tokio::test]
async fn a_stranger_that_answers_pings_still_runs_out_of_time() {
    let (stranger, known) = (Peer::random(), Peer::random());
    let node = TestNode::start(&known.as_partner("known", "")).await;
    let (partner, visit) = (known.connect(&node).await, stranger.connect(&node).await);
    visit.closed().await;
    partner.ask(Kind::Watch(Watch {})).await.unwrap();
}

async fn a_stranger_has_few_connections_streams_and_bytes(node: Builder) {
    let node = node.start().await;
    let peer = Peer::random();
    let several = join_all((0..6).map(|_| peer.connect(&node))).await;
    let kept = join_all(several.iter().map(|connection| connection.stream(MESH))).await;
    assert!((1..=4).contains(&kept.iter().flatten().count()));

    let connection = Peer::random().connect(&node).await;
    let mut held = Vec::new();
    while let Some(stream) = connection.stream(MESH).await {
        held.push(stream);
        assert!(held.len() <= 16);
    }
    connection.closed().await;

    // The limit is under every protocol, and this one would echo for ever.
    let connection = Peer::random().connect(&node).await;
    let mut pings = connection.stream("/ipfs/ping/1.0.0").await.unwrap();
    // 32 bytes, which the echo turns into a frame with an unknown field.
    let ping = [&[31, 0x7a, 29][..], &[0; 29]].concat();
    let mut echoed = 0;
    'echo: while pings.write(&ping.repeat(256)).await {
        for _ in 0..256 {
            let Some(()) = pings.next().await else { break 'echo };
            echoed += ping.len();
        }
        assert!(echoed <= 128 * 1024);
    }
    assert!(echoed > 0);
    connection.closed().await;
}

async fn a_crowd_of_strangers_keeps_no_partner_out(node: Builder) {
    let owner = node.clone().config(service("fx", &[], "")).start().await;
    let (early, late) = tokio::join!(node.clone().start(), node.start());
    pair(&owner, &early, &["--service", "fx"]).await;
    let running = early.session("owner/fx").await;

    let first = Peer::random().connect(&owner).await;
    let mut crowd = Vec::new();
    for _ in 0..10 {
        crowd.extend(join_all((0..8).map(async |_| Peer::random().connect(&owner).await)).await);
    }
    // Each has been seated, or turned out, once it has been given a stream or refused one.
    let seated = join_all(crowd.iter().map(|connection| connection.stream(MESH))).await;
    assert!(seated.iter().flatten().count() <= 64);
    first.closed().await;

    let ticket = owner.cli(&["invite", "late", "--service", "fx"]).await;
    late.cli(&["join", &ticket, "--as", "owner"]).await;
    late.session("owner/fx").await.assert_works().await;
    running.assert_works().await;
}

#[tokio::test]
async fn handshakes_that_never_finish_keep_no_partner_out() {
    let site = Route::Partner
        .start(
            TestNode::builder().tcp().config(service("fx", &[], "")),
            TestNode::builder().p2p(&["none"]),
        )
        .await;
    let Site { owner, guest: Some(mut guest), .. } = site else { unreachable!() };
    guest.stop().await;
    let (port, before) =
        (owner.addresses[0].split('/').nth(4).unwrap(), procfs::descriptors(owner.pid()));
    let mut silent = Vec::new();
    for _ in 0..400 {
        silent.push(tokio::net::TcpStream::connect(format!("127.0.0.1:{port}")).await.unwrap());
    }
    guest.start_again().await;
    shows(&guest, "owner", "online", true).await;
    assert!(procfs::descriptors(owner.pid()) < before + 300);
    guest.session("owner/fx").await.assert_works().await;
}
