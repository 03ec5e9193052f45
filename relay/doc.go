// Package relay forwards the outbox's log to sinks.
//
// Each [Route] has a cursor of its own in the database and moves at its own
// pace. Any number of processes may run a route: one holds its lease, and the
// rest stand by. A committed message reaches the sink at least once, and no
// version of a stream is sent before the sink has accepted the one before it.
//
// An outage is retried for ever. A message that the sink rejects, or that keeps
// failing while other streams succeed, is held in the database with the later
// ones of its stream, and the other streams go on.
package relay
