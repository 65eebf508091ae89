"""Carries calls across a restart of the server, a move to another, and the end of a lease.

Start at `failover`, which runs a call again on the next server. `session_locator` finds that server
or moves the session there. `recovery_state` and `step_ledger` have what must then be sent again.
`servers` knows who answers at a client's addresses. docs/recovery.md says what callers see.
"""
