package relay

import (
	"cmp"
	"errors"
	"log/slog"
	"sync"
)

// The parts of a route that can fail independently.
const (
	partRoute = iota
	partLease
	partRead
	partSave
	partSink
	partCount
)

var (
	partNames     = [partCount]string{"route", "lease", "read", "save", "sink"}
	errNotRunning = errors.New("it is not running")
)

// health remembers each part's last error, and logs only when that changes.
type health struct {
	log   *slog.Logger
	mu    sync.Mutex
	parts [partCount]error
}

func (h *health) report(part int, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	switch before := h.parts[part]; {
	case part == partRoute:
	case err != nil && (before == nil || before.Error() != err.Error()):
		h.log.Warn("failing, and will retry", "part", partNames[part], "error", err)
	case err == nil && before != nil:
		h.log.Info("recovered", "part", partNames[part])
	}
	h.parts[part] = err
}

// reset leaves one error: why the route is not running.
func (h *health) reset(err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.parts = [partCount]error{partRoute: err}
}

// forgetTerm drops the errors that only a leader can have.
func (h *health) forgetTerm() {
	h.mu.Lock()
	defer h.mu.Unlock()
	clear(h.parts[partRead:])
}

func (h *health) problem() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	return cmp.Or(cmp.Or(h.parts[partLease:]...), h.parts[partRoute])
}
