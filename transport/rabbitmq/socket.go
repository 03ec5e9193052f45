package rabbitmq

import (
	"bufio"
	"net"
	"sync"
)

// socket gives the library's connection two things that it lacks: one write for
// many messages, and a way to stop reading.
type socket struct {
	net.Conn
	// pause is locked while nothing may be read.
	pause sync.RWMutex

	mu     sync.Mutex
	buffer *bufio.Writer
	corked bool
}

func newSocket(conn net.Conn) *socket {
	return &socket{Conn: conn, buffer: bufio.NewWriterSize(conn, 64<<10)}
}

func (s *socket) Read(p []byte) (int, error) {
	s.pause.RLock()
	s.pause.RUnlock() //nolint:staticcheck // it only waits for a pause to end
	return s.Conn.Read(p)
}

func (s *socket) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.corked {
		return s.buffer.Write(p)
	}
	return s.Conn.Write(p)
}

// cork starts or ends a run of writes that await no answer.
func (s *socket) cork(on bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.corked = on; s.buffer.Flush() != nil {
		_ = s.Close() // the library learns of it by reading
	}
}
