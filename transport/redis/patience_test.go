package redis

import (
	"io"
	"net"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestOnlySilenceEndsACall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		near, far := net.Pipe()
		defer near.Close()
		const reply = "a reply that takes minutes"
		go func() {
			for i := range reply {
				<-time.After(9 * time.Second) // on the test's own clock
				_, _ = far.Write([]byte{reply[i]})
			}
		}()
		conn := patientConn{near, 10 * time.Second}
		got, err := io.ReadAll(conn)
		require.Equal(t, reply, string(got))
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)
		_, err = conn.Write([]byte("unheard"))
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	})
}
