package wire_test

import (
	"maps"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/http/httpguts"

	"github.com/postrider/postrider/internal/wire"
	"github.com/postrider/postrider/outbox"
)

type headers = map[string]string

func encode(binding *wire.Binding, m *outbox.Message) headers {
	sent := headers{}
	binding.Encode(m, func(name, value string) { sent[name] = value })
	return sent
}

func TestEncodeSpellsTheEnvelope(t *testing.T) {
	m := outbox.Message{
		ID: "e1", Stream: outbox.Stream{Tenant: "acme", Type: "ticket", ID: "a b"}, Version: 3, Type: "ticket.opened.v1", Topic: "ticket",
		OccurredAt: time.Date(2026, 1, 2, 3, 4, 5, 6000, time.UTC), ContentType: "application/json", Position: 9,
		Headers: headers{"origin": "web", "Status": "404"},
	}
	assert.Equal(t, headers{
		"ce-specversion": "1.0", "ce-id": "e1", "ce-source": "postrider", "ce-type": "ticket.opened.v1", "ce-subject": "a%20b",
		"ce-time": "2026-01-02T03:04:05.000006Z", "ce-tenant": "acme", "ce-streamtype": "ticket", "ce-streamversion": "3", "ce-position": "9",
		"ce-headers": "%7B%22Status%22:%22404%22%7D", "origin": "web", "content-type": "application/json", "_watermill_message_uuid": "e1",
	}, encode(wire.HTTP, &m))
	assert.Equal(t, "a b", encode(wire.Kafka, &m)["ce_subject"])
	assert.Equal(t, "404", encode(wire.AMQP, &m)["Status"])
}

func TestDecodeReadsOtherProducers(t *testing.T) {
	const structured = `{"specversion":"1.0","id":"1","source":"/shop","type":"paid",`
	for name, c := range map[string]struct {
		headers                                  headers
		body, id, kind, contentType, wantPayload string
	}{
		"Watermill":      {headers{wire.WatermillUUID: "u"}, `{"specversion":1}`, "u", "orders", "", `{"specversion":1}`},
		"Watermill CQRS": {headers{wire.WatermillUUID: "u", "name": "OrderPaid"}, "x", "u", "OrderPaid", "", "x"},
		"binary":         {headers{"Ce-Id": "1", "Ce-Source": "/shop", "Ce-Type": "paid", "Content-Type": "text/plain"}, "x", "/shop#1", "paid", "text/plain", "x"},
		"binary on NATS": {headers{"ce-id": "1", "ce-source": "/shop", "ce-type": "paid", "ce-datacontenttype": "text/plain"}, "x", "/shop#1", "paid", "text/plain", "x"},
		"binary on AMQP": {headers{"cloudEvents:id": "1", "cloudEvents:source": "/shop", "cloudEvents:type": "paid"}, "x", "/shop#1", "paid", "", "x"},
		"structured":     {nil, structured + `"data":{"a": 1}}`, "/shop#1", "paid", "application/json", `{"a": 1}`},
		"structured text": {
			headers{"content-type": "application/cloudevents+json; charset=utf-8", wire.WatermillUUID: "u"},
			structured + `"datacontenttype":"text/plain","data":"a\nb"}`, "/shop#1", "paid", "text/plain", "a\nb",
		},
		"structured bytes": {nil, structured + `"datacontenttype":"image/png","data_base64":"AP8="}`, "/shop#1", "paid", "image/png", "\x00\xff"},
	} {
		t.Run(name, func(t *testing.T) {
			m := wire.Decode("orders", maps.All(c.headers), []byte(c.body))
			require.Empty(t, m.Defect)
			assert.Equal(t, []string{c.id, c.kind, c.contentType, c.wantPayload, "orders"}, []string{m.ID, m.Type, m.ContentType, string(m.Payload), m.Topic})
			assert.False(t, m.HasStream())
		})
	}
}

func TestDecodeKeepsIDsFromLongSourcesApart(t *testing.T) {
	decode := func(id string) outbox.Message {
		return wire.Decode("t", maps.All(headers{"ce_id": id, "ce_type": "x", "ce_source": strings.Repeat("s", 300)}), nil)
	}
	assert.Empty(t, decode("1").Defect)
	assert.Equal(t, decode("1").ID, decode("1").ID)
	assert.NotEqual(t, decode("1").ID, decode("2").ID)
}

func TestDecodeNamesTheDefect(t *testing.T) {
	own := func(name, value string) headers {
		return headers{"ce_source": "postrider", "ce_id": "1", "ce_type": "x", name: value}
	}
	for defect, c := range map[string]struct {
		headers headers
		body    string
	}{
		"id is empty":        {headers{"a": "b"}, "{}"},
		`version "seven"`:    {own("ce_streamversion", "seven"), "x"},
		`position "1.5"`:     {own("ce_position", "1.5"), "x"},
		`time "noon"`:        {own("ce_time", "noon"), "x"},
		"headers attribute":  {own("ce_headers", "[]"), "x"},
		"not the CloudEvent": {headers{"content-type": "application/cloudevents+json"}, "{"},
		"not base64":         {headers{"a": "b"}, `{"specversion":"1.0","id":"1","data_base64":"!"}`},
	} {
		m := wire.Decode("orders", maps.All(c.headers), []byte(c.body))
		assert.Contains(t, m.Defect, defect)
		assert.Equal(t, c.headers, m.Headers, defect)
		assert.Equal(t, c.body, string(m.Payload), defect)
	}
}

func FuzzRoundTrip(f *testing.F) {
	f.Add("id", "stream", "name", "value", []byte("{}"))
	f.Add(" %41\n", "a/b\r\n", "CE-ID", " \x00", []byte{0xff})
	f.Add("é", "+", "ce_datacontenttype", "", []byte(`{"specversion":"1.0"}`))
	f.Fuzz(func(t *testing.T, id, streamID, name, value string, payload []byte) {
		m := outbox.Message{
			ID: id, Stream: outbox.Stream{Tenant: id, Type: "s", ID: streamID}, Version: 1, Type: id, Topic: id, Key: streamID,
			ContentType: "application/json", Headers: headers{name: value}, Payload: payload,
		}
		if m.Validate() != nil || name == "" || !utf8.ValidString(name) || !utf8.ValidString(value) {
			return
		}
		for _, binding := range []*wire.Binding{wire.Kafka, wire.HTTP, wire.AMQP} {
			require.Equal(t, m, wire.Decode("other", maps.All(encode(binding, &m)), payload))
		}
		for name, value := range encode(wire.HTTP, &m) {
			require.True(t, httpguts.ValidHeaderFieldName(name) && httpguts.ValidHeaderFieldValue(value), "%q: %q", name, value)
		}
	})
}

func FuzzDecode(f *testing.F) {
	f.Add("ce_source", "postrider", "ce_streamversion", "-1", []byte(nil))
	f.Add("\xff", "\xfe", wire.WatermillUUID, "u", []byte("x"))
	f.Add("a", "b", "c", "d", []byte(`{"specversion":"1.0","id":7,"source":"s","type":"t","x":[1],"data":null}`))
	f.Fuzz(func(t *testing.T, name1, value1, name2, value2 string, payload []byte) {
		m := wire.Decode("topic", maps.All(headers{name1: value1, name2: value2}), payload)
		if m.Defect == "" {
			require.NoError(t, m.Validate())
		} else {
			require.Equal(t, payload, m.Payload)
		}
		for name, value := range m.Headers {
			require.True(t, utf8.ValidString(name) && utf8.ValidString(value), "%q: %q", name, value)
		}
	})
}
