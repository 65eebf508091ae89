"""What users call: clients, sessions, casts, layers, blocks and experts.

Start at `client.connect`, then `session` and `endpoint`. A method checks its arguments, turns them
into items (`casts`, `passes`), and has a `Failover` send those. `trainer_link` and `step_sender`
keep a session in step with a trainer that runs its own kernels.
"""
