//! Runs the six small-file phases: create, stat and delete, in sequential and then in random order.

mod tree;

use anyhow::Result;

use self::tree::{FileOrder, Tree};
use super::meter::PhaseTimer;
use super::session::BenchSession;
use crate::phase::Phase;
use crate::results::SmallFiles;

pub fn run(session: &mut BenchSession) -> Result<()> {
    use Phase::*;
    let Some(work) = session.plan.small_files else {
        return Ok(());
    };
    run_group(
        session,
        work,
        FileOrder::Sequential,
        [SeqCreate, SeqStat, SeqDel],
    )?;
    run_group(
        session,
        work,
        FileOrder::Random,
        [RanCreate, RanStat, RanDel],
    )
}

fn run_group(
    session: &mut BenchSession,
    work: SmallFiles,
    order: FileOrder,
    [create_phase, stat_phase, delete_phase]: [Phase; 3],
) -> Result<()> {
    let mut create = session.begin(create_phase, work.count)?;
    let mut trees = create_files(session, work, order, &mut create)?;
    session.finish(&create);

    let mut stat = session.begin(stat_phase, work.count)?;
    while stat.wants_another_pass() {
        for tree in &mut trees {
            tree.reorder(&mut session.numbers);
        }
        let shares = trees.iter().map(Tree::cached_share);
        stat.expect_cached(shares.sum::<Result<f64>>()? / trees.len() as f64);
        stat.pass(trees.iter_mut().collect(), Tree::stat_files)?;
    }
    session.finish(&stat);

    let mut delete = session.begin(delete_phase, work.count)?;
    delete_files(session, trees, &mut delete)?;
    session.finish(&delete);

    // Creating and deleting can only be repeated as a pair, since each needs the other to have run.
    let notice = session.progress.begin_repeats();
    while create.wants_another_pass() || delete.wants_another_pass() {
        let trees = create_files(session, work, order, &mut create)?;
        delete_files(session, trees, &mut delete)?;
        session.record(&create);
        session.record(&delete);
        notice.tick();
    }
    Ok(())
}

fn create_files<'a>(
    session: &mut BenchSession<'a>,
    work: SmallFiles,
    order: FileOrder,
    meter: &mut PhaseTimer,
) -> Result<Vec<Tree<'a>>> {
    let plan = session.plan;
    let mut trees = Vec::new();
    for worker in 0..plan.concurrency {
        let mut tree = Tree::new(session.scratch_path(worker), worker, plan, work, order)?;
        tree.prepare(&mut session.numbers)?;
        trees.push(tree);
    }
    meter.pass(trees.iter_mut().collect(), Tree::create_files)?;
    Ok(trees)
}

fn delete_files(
    session: &mut BenchSession,
    mut trees: Vec<Tree>,
    meter: &mut PhaseTimer,
) -> Result<()> {
    for tree in &mut trees {
        tree.reorder(&mut session.numbers);
    }
    meter.pass(trees.iter_mut().collect(), Tree::delete_files)
}
