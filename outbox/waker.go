package outbox

import (
	"sync"
	"time"

	"github.com/lib/pq"
)

// A waker shares one listening connection among a store's sleeping readers.
type waker struct {
	mu       sync.Mutex
	sleepers map[chan struct{}]bool
	listener *pq.Listener
}

func (w *waker) subscribe(url, channel string) chan struct{} {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.listener == nil {
		listener := pq.NewListener(url, 100*time.Millisecond, 5*time.Second, nil)
		w.listener, w.sleepers = listener, map[chan struct{}]bool{}
		// Listen has no time-out, so no reader waits for it. If it fails, they poll.
		go func() { _ = listener.Listen(channel) }()
		go func() {
			for range listener.Notify { // also once after each reconnection
				w.wakeAll()
			}
		}()
	}
	woken := make(chan struct{}, 1)
	w.sleepers[woken] = true
	return woken
}

func (w *waker) wakeAll() {
	w.mu.Lock()
	defer w.mu.Unlock()
	for woken := range w.sleepers {
		select {
		case woken <- struct{}{}:
		default:
		}
	}
}

func (w *waker) unsubscribe(woken chan struct{}) {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.sleepers, woken)
	if len(w.sleepers) == 0 {
		// Close can wait behind a Listen on a dead connection.
		go func(listener *pq.Listener) { _ = listener.Close() }(w.listener)
		w.listener = nil
	}
}
