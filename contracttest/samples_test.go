package contracttest_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/contracttest"
	"github.com/postrider/postrider/outbox"
)

func recording(path string, messages []outbox.Message) func(testing.TB) {
	return func(t testing.TB) { contracttest.RecordSamples(t, path, messages) }
}

func TestContractFilesAreWrittenOnlyOnRequest(t *testing.T) {
	path := filepath.Join(t.TempDir(), "testdata", "events.json")
	record := recording(path, capture(t, paid{"card"}))
	t.Setenv(contracttest.UpdateVariable, "")
	fails(t, record, "does not exist", contracttest.UpdateVariable)
	t.Setenv(contracttest.UpdateVariable, "1")
	t.Setenv("CI", "true")
	fails(t, record, "never rewritten in CI")
	require.NoFileExists(t, path)
	updating(t, record)
	record(t)
}

func TestContractSamplesTellFormatsFromValues(t *testing.T) {
	template := capture(t, paid{"card"})[0]
	with := func(name, value string) []outbox.Message {
		m := template
		m.Payload = []byte(`{"` + name + `":` + value + `}`)
		return []outbox.Message{m}
	}
	const uuid1, uuid2 = `"0198c0de-0000-7000-8000-000000000001"`, `"f47ac10b-58cc-4372-a567-0e02b2c3d479"`
	for _, c := range []struct{ name, first, same, changed, want string }{
		{"id", uuid1, uuid2, `"17"`, `field "id" was a UUID, and is now a number in a string`},
		{"id", `"9"`, `"10"`, `"0"`, "is now a placeholder id"},
		{"id", `"01ARZ3NDEKTSV4RRFFQ69G5FAV"`, `"01BX5ZZKBKACTAV9WEVGEMMVRZ"`, `"9m4e2mr0ui3e8a215n4g"`, "is now an id of 20 characters"},
		{"n", `2`, `-2.5`, `"2"`, "was a number, and is now a number in a string"},
		{"at", `"2026-03-04T05:06:07Z"`, `"2027-11-12T13:14:15.5+07:00"`, `"2026-03-04 05:06:07"`, `is now a time like "yyyy-nn-nn nn:nn:nn"`},
		{"at", `"Wed, 4 Mar 2026 05:06:07 UTC"`, `"Fri, 12 Nov 2027 13:14:15 CEST"`, `"04/03/2026"`, `is now a time like "nn/nn/yyyy"`},
		{"at", `"2026-03-04 05:06:07.1 +0000 UTC"`, `"2027-11-12 13:14:15 -0300 -03 m=+0.01"`, `"2026-03-04"`, `is now a time like "yyyy-nn-nn"`},
		{"created", `1772600767`, `1872600767`, `1772600767000`, "was a time in Unix seconds, and is now a time in Unix milliseconds"},
		{"by", `{` + uuid1 + `:[{"n":1}]}`, `{` + uuid2 + `:[{"n":2},{"n":3}]}`, `{` + uuid1 + `:[{"n":null}]}`, `field "by.<a UUID>[].n" was a number, and is now null`},
	} {
		path := filepath.Join(t.TempDir(), "events.json")
		updating(t, recording(path, with(c.name, c.first)))
		before, err := os.ReadFile(path)
		require.NoError(t, err)
		recording(path, with(c.name, c.same))(t)
		updating(t, recording(path, with(c.name, c.same)))
		fails(t, recording(path, with(c.name, c.changed)), c.want)
		after, err := os.ReadFile(path)
		require.NoError(t, err)
		require.Equal(t, string(before), string(after))
	}
}

func TestContractOldSamplesStayAndMustBind(t *testing.T) {
	path := filepath.Join(t.TempDir(), "events.json")
	first := capture(t, raw("order.placed", strings.Replace(placedJSON, "cents", "amount", 1)), paid{"card"})
	second := capture(t, raw("order.placed", placedJSON))
	updating(t, recording(path, first))
	fails(t, recording(path, second), `field "amount" (a number) is gone`, `field "cents" (a number) is new`, `"order.paid" is no longer appended`)
	updating(t, recording(path, second))
	recording(path, second)(t)

	samples := contracttest.Samples(t, path)
	require.Len(t, samples, 3)
	needs := contracttest.Requirements{Handlers: []consumer.Handler{handle[placed](), handle[paid]()}}
	fails(t, func(t testing.TB) { needs.Bind(t, samples) }, `an old sample of "order.placed": field "cents"`, "it has only old samples")
	needs.Retired = []string{"order.paid"}
	needs.Bind(t, second)

	fails(t, recording(path, first), `field "cents" (a number) is gone`)
	updating(t, recording(path, first))
	require.Len(t, contracttest.Samples(t, path), 3)
}
