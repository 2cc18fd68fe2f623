//! The old process's part in an upgrade: what it stops, and when, around the exchange in
//! `handover_protocol`.

use std::io;

use tracing::info;

use super::handover_protocol::Successor;
use super::running::Daemon;
use super::signals::Signals;
use crate::store::Unsaved;

/// Returns the process that now serves, or `None` if an order to stop came before that was ready and
/// so ended it. After an error, this process serves as before.
pub async fn upgrade(daemon: &Daemon, signals: &mut Signals) -> Result<Option<Successor>, String> {
    if !daemon.can_upgrade {
        return Err("this gateway cannot be upgraded".into());
    }
    if std::process::id() == 1 {
        return Err("process 1 cannot exit without ending its container; replace that".into());
    }
    info!("upgrading: starting a new process");
    let process = &daemon.gateway.process;
    let folder = daemon.state.locked_folder();
    let successor = Successor::start(
        daemon.sockets.all(),
        &process.generated_secret,
        folder.as_deref(),
    );
    let successor = successor.map_err(|error| format!("cannot start the new process: {error}"))?;

    daemon.state.set_frozen(true);
    let was_saving = daemon.pause_saving().await;
    let mut is_stopping = false;
    let ready = tokio::select! {
        biased;
        () = signals.stop() => {
            is_stopping = true;
            Err(io::ErrorKind::Interrupted.into())
        }
        ready = successor.ready() => ready,
    };
    let outcome = match ready {
        Ok(()) => hand_over(daemon, &successor).await,
        Err(error) => Err(error),
    };
    let Err(error) = outcome else {
        return Ok(Some(successor));
    };

    let cause = successor.abandon(&error);
    process.engine.memory.abandon_handover();
    daemon.state.set_frozen(false);
    if let Some(folder) = daemon.state.get().filter(|_| was_saving) {
        folder.resume_saving();
    }
    if is_stopping {
        return Ok(None);
    }
    daemon
        .accept_again()
        .map_err(|error| format!("{cause}, and accepting cannot resume: {error}"))?;
    Err(cause)
}

/// Moves the counts to the new process, while this one still serves.
async fn hand_over(daemon: &Daemon, successor: &Successor) -> io::Result<()> {
    let state = &daemon.gateway.process.engine;
    let began = successor.copy_counts(state.clone()).await?;
    // A block that was ordered here after the last round would be lost.
    daemon.admin.drain();
    successor.give_rest(state.clone(), began).await?;
    // The holds that they wait for now end in the new process, so they must start to ask.
    state.queues.wake_all();
    let (state, gateway) = (state.clone(), daemon.gateway.clone());
    let hand_over = move || {
        state.hand_over_api_holds(crate::clock::now());
        state.hand_over_replies();
        if let Some(learned) = state.in_flight.export() {
            state.memory.hand_over(Unsaved::Capacity(learned));
        }
        state.redis_backlog.hand_over_pending(&state.memory);
        state.redis_backlog.share_balances(&state.memory);
        gateway.save_history();
    };
    // The new process serves by now, so nothing here may fail the upgrade.
    let _ = tokio::task::spawn_blocking(hand_over).await;
    Ok(())
}
