package outbox_test

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/outbox"
)

func FuzzCursor(f *testing.F) {
	for _, seed := range []string{"", "\x01\x00\x00\x00", "\x01\x09\x02\x02id\x01\x01\x03\x00", "\x01\x02\x00\x00\x01\x05", "\x01\x05\x00\x7f"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		var cursor outbox.Cursor
		if cursor.UnmarshalBinary(data) != nil {
			require.Zero(t, cursor)
			return
		}
		var last int64
		for low, high := range cursor.Holes() {
			require.True(t, last < low && low <= high && high < cursor.Position(), "hole %d to %d", low, high)
			last = high
		}
		require.Equal(t, cursor, saved(t, cursor))
	})
}

func FuzzMessageJSON(f *testing.F) {
	f.Add([]byte(`{"id":"a","tenant":"t","version":1,"occurred_at":"2020-01-01T00:00:00+07:00","headers":{"h":"\u0000"},"payload":"é"}`))
	f.Add([]byte(`{"payload_base64":"AP8=","erased":true,"baseline":true}`))
	f.Add([]byte("\xff\x00"))
	f.Fuzz(func(t *testing.T, data []byte) {
		var m, again outbox.Message
		if json.Unmarshal(data, &m) != nil || m.OccurredAt.Year() < 1 || m.OccurredAt.Year() > 9999 {
			m = outbox.Message{Payload: data}
		}
		text, err := json.Marshal(m)
		require.NoError(t, err)
		require.NoError(t, json.Unmarshal(text, &again))
		if len(m.Headers) == 0 {
			m.Headers = nil
		}
		m.Payload = append([]byte{}, m.Payload...)
		require.Equal(t, m, again)
	})
}

func FuzzStreamKey(f *testing.F) {
	f.Add("", "a/b", "%2F+ ")
	f.Fuzz(func(t *testing.T, tenant, streamType, id string) {
		stream := outbox.Stream{Tenant: tenant, Type: streamType, ID: id}
		parsed, err := outbox.ParseStream(stream.String())
		require.NoError(t, err)
		require.Equal(t, stream, parsed)
	})
}
