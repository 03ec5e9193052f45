package outbox

// A Recorder collects the events that an aggregate raises until they are
// appended. ID is the type of the aggregate's persistence id. The zero value is
// ready to use.
type Recorder[ID any] struct {
	pending []func(ID) Event
}

// Raise records an event.
func (r *Recorder[ID]) Raise(event Event) {
	r.RaiseWithID(func(ID) Event { return event })
}

// RaiseWithID records an event that cannot be built before the database has
// assigned the aggregate's id. It keeps its place among the other events.
//
// build runs later, so it should capture values, not fields that may change.
func (r *Recorder[ID]) RaiseWithID(build func(id ID) Event) {
	r.pending = append(r.pending, build)
}

// Events builds the recorded events for id, in the order raised. It forgets
// nothing: after a rollback, call it again with the id that the retry was given.
func (r *Recorder[ID]) Events(id ID) []Event {
	events := make([]Event, len(r.pending))
	for i, build := range r.pending {
		events[i] = build(id)
	}
	return events
}

// Len counts the recorded events.
func (r *Recorder[ID]) Len() int { return len(r.pending) }

// Clear forgets the recorded events. Call it once they have been committed.
func (r *Recorder[ID]) Clear() { r.pending = nil }
