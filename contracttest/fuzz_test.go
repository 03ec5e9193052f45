package contracttest

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/outbox"
)

// Whatever a file holds, it is refused or it can be used. Whatever a payload
// holds, its sample reads back as the same format.
func FuzzContractFiles(f *testing.F) {
	for _, path := range []string{"testdata/events.json", "testdata/consumers/billing.json", "../reporting/testdata/requirements.json"} {
		text, err := os.ReadFile(path)
		require.NoError(f, err)
		f.Add(text, []byte(`{"order_id":"17","cents":250,"at":"2 Jan 2026 03:04","lines":[{"id":0},null]}`))
	}
	f.Add([]byte(`{"handles":[{"type":"order.placed.v1","json":{"type":"array","elem":{"type":"recursive","up":1}}},null]}`), []byte("[[]]\xff"))
	path := filepath.Join(f.TempDir(), "contract.json")
	f.Fuzz(func(t *testing.T, text, payload []byte) {
		messages := []outbox.Message{{ID: "1", Type: "order.placed.v1", Topic: "order", ContentType: outbox.ContentTypeJSON, Payload: payload}}
		require.NoError(t, os.WriteFile(path, text, 0o600))

		var needs requirementFile
		if readFile(path, &needs) == nil {
			if needs.summary(); needs.prepare() == nil {
				needs.check(messages)
			}
		}

		var samples, reread sampleFile
		if readFile(path, &samples) != nil || samples.validate() != nil {
			samples = sampleFile{}
		}
		samples.update(messages)
		require.NoError(t, writeFile(path, samples))
		require.NoError(t, readFile(path, &reread))
		require.Empty(t, reread.update(messages))
	})
}
