package outbox

import (
	"context"
	"sync"
	"time"

	"github.com/lib/pq"
)

// A waker shares one listening connection among a store's sleeping readers.
type waker struct {
	mu       sync.Mutex
	sleepers map[chan struct{}]bool
	stop     context.CancelFunc
}

func (w *waker) subscribe(listen func(context.Context, string, func()), channel string) chan struct{} {
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.sleepers) == 0 {
		ctx, stop := context.WithCancel(context.Background())
		w.stop, w.sleepers = stop, map[chan struct{}]bool{}
		go listen(ctx, channel, w.wakeAll) // no reader waits for it; if it fails, they poll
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
		w.stop()
	}
}

func listenOn(url string) func(context.Context, string, func()) {
	return func(ctx context.Context, channel string, wake func()) {
		listener := pq.NewListener(url, 100*time.Millisecond, 5*time.Second, nil)
		context.AfterFunc(ctx, func() { _ = listener.Close() })
		go func() { _ = listener.Listen(channel) }() // it has no time-out
		for range listener.Notify {                  // also once after each reconnection
			wake()
		}
	}
}
