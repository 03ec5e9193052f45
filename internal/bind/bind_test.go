package bind_test

import (
	"encoding/json"
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"strings"
	"testing"
	"time"
	"uuid"

	googleuuid "github.com/google/uuid"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/bind"
)

type line struct {
	SKU   string `json:"sku"`
	Count uint8  `json:"count"`
}

type tree struct {
	Name     string `json:"name"`
	Children []tree `json:"children"`
}

type audit struct {
	By     string `json:"by"`
	Status int    `json:"status"` // shadowed
}

type order struct {
	audit
	OrderID  string          `json:"order_id"`
	ParentID int64           `json:"parentId" postrider:"optional"`
	AgentID  string          `json:"agent_id,omitempty"`
	ShardID  int             `json:"shard_id" postrider:"notid"`
	Owner    uuid.UUID       `json:"owner" postrider:"id"`
	ItemIDs  []int           `json:"item_ids"`
	Status   string          `json:"status" postrider:"oneof=new|on hold"`
	Paid     bool            `json:"paid"`
	Big      int64           `json:"big,string"`
	Weight   float64         `json:"weight"`
	At       time.Time       `json:"at"`
	Due      *time.Time      `json:"due"`
	Lines    []line          `json:"lines"`
	Stock    map[int]line    `json:"stock"`
	Point    [2]int          `json:"point"`
	Blob     []byte          `json:"blob"`
	Extra    any             `json:"extra"`
	Raw      json.RawMessage `json:"raw"`
	Tree     tree            `json:"tree"`
	Skipped  string          `json:"-"`
}

var goodOrder = order{
	By: "é \"<ann>\"\n", OrderID: "7", Owner: uuid.MustParse("0198c0de-0000-7000-8000-000000000001"), ItemIDs: []int{4},
	Status: "on hold", Big: 1<<62 + 1, Weight: 1.2345678901234568e20, At: time.Date(2026, 1, 2, 3, 4, 5, 6, time.UTC),
	Lines: []line{{"a", 1}}, Stock: map[int]line{3: {"b", 2}}, Point: [2]int{1, 2}, Blob: []byte{0, 255},
	Extra: map[string]any{"a": []any{1.5, "x", true, nil}}, Raw: json.RawMessage(`{"x":1}`), Tree: tree{"root", []tree{{Name: "leaf"}}},
}

// binders returns T's binder, and its shape as another repository would read it from a file.
func binders[T any](t testing.TB) (*bind.Binder, *bind.Shape) {
	binder, err := bind.For(reflect.TypeFor[T]())
	require.NoError(t, err)
	var shape bind.Shape
	require.NoError(t, json.Unmarshal(encode(t, binder.Shape()), &shape))
	require.NoError(t, shape.Prepare())
	return binder, &shape
}

func encode(t testing.TB, v any) []byte {
	data, err := json.Marshal(v)
	require.NoError(t, err)
	return data
}

func TestBindsWhatEncodingJSONWrites(t *testing.T) {
	binder, shape := binders[order](t)
	for _, contentType := range []string{"", "application/json", "Application/JSON; charset=utf-8", "application/vnd.order+json"} {
		got := order{Skipped: "stale"}
		require.NoError(t, binder.Bind(contentType, encode(t, goodOrder), &got))
		require.Equal(t, goodOrder, got)
		require.Empty(t, shape.Check(contentType, encode(t, goodOrder)))
	}
	require.ErrorContains(t, binder.Bind("text/xml", []byte("{}"), new(order)), `expected JSON, got the content type "text/xml"`)
	require.ErrorContains(t, binder.Bind("", []byte("{}"), new(line)), "into *bind_test.line")
}

func TestRules(t *testing.T) {
	binder, shape := binders[order](t)
	good := string(encode(t, goodOrder))
	for _, c := range []struct{ old, with, want string }{
		{`"paid":false`, `"paid":true,"added":{"PAID":1},"Paid":2`, ""},
		{`"parentId":0,`, ``, ""},
		{`"parentId":0`, `"parentId":null,"agent_id":""`, ""},
		{`"lines":[{"sku":"a","count":1}]`, `"lines":null`, ""},
		{`"paid"`, `"p\u0061id"`, ""},
		{`"paid"`, `"SECRET"`, `field "paid": expected a boolean, got nothing: the field is required`},
		{`"due":null,`, ``, `field "due": expected a time in RFC 3339 form, got nothing`},
		{`"paid"`, `"Paid"`, `field "paid": expected exactly that name, got "Paid", which matches only by letter case`},
		{`"parentId"`, `"parentID"`, `only by letter case`},
		{`"paid":false`, `"paid":false,"paid":true`, `field "paid": expected the field once`},
		{`"paid":false`, `"paid":null`, `field "paid": expected a boolean, got null`},
		{`"count":1`, `"count":"SECRET"`, `field "lines[0].count": expected an integer (uint8), got a string`},
		{`"count":1`, `"count":256`, `got an integer out of its range`},
		{`"count":1`, `"count":1.5`, `got a number with a fraction`},
		{`{"sku":"a","count":1}`, `null`, `field "lines[0]": expected an object, got null`},
		{`"count":2`, `"n":2`, `field "stock.*.count"`},
		{`"3":`, `"SECRET":`, `field "stock.*": expected an integer (int64) inside a string`},
		{`"name":"leaf"`, `"name":1`, `field "tree.children[0].name": expected a string, got a number`},
		{`123456789012345680000`, `9007199254740993`, `field "weight": expected a number (float64), got an integer that loses precision`},
		{`1.5`, `9007199254740993`, `field "extra.*[0]"`},
		{`"4611686018427387905"`, `5`, `field "big": expected an integer (int64) inside a string, got a number`},
		{`"on hold"`, `"SECRET"`, `field "status": expected one of new, on hold, got a value outside that set`},
		{`"order_id":"7"`, `"order_id":"0"`, `got a placeholder id`},
		{`"order_id":"7"`, `"order_id":""`, `got a placeholder id`},
		{`"order_id":"7"`, `"order_id":"7","agent_id":"0"`, `field "agent_id": expected a real id`},
		{`[4]`, `[4,0]`, `field "item_ids[1]": expected a real id`},
		{goodOrder.Owner.String(), uuid.Nil().String(), `field "owner": expected a real id`},
		{goodOrder.Owner.String(), "SECRET", `field "owner": expected a UUID`},
		{`2026-01-02T03`, `SECRET`, `field "at": expected a time in RFC 3339 form, got a string in another format`},
		{`[1,2]`, `[1,2,3]`, `field "point": expected an array of 2, got one of 3`},
		{`"AP8="`, `"SECRET!"`, `field "blob": expected bytes in base64`},
		{good, ``, `the payload: expected JSON, got nothing`},
		{good, `null`, `the payload: expected an object, got null`},
		{good, good + `SECRET`, `a syntax error`},
		{good, good[:40], `a syntax error`},
		{`1.5`, strings.Repeat("[", 5000), `a syntax error`},
	} {
		require.Contains(t, good, c.old)
		payload := []byte(strings.Replace(good, c.old, c.with, 1))
		err, checked := binder.Bind("", payload, new(order)), shape.Check("", payload)
		if c.want == "" {
			require.NoError(t, err, c.with)
			require.Empty(t, checked, c.with)
			continue
		}
		require.ErrorContains(t, err, c.want)
		require.EqualError(t, checked[0], err.Error())
		require.NotContains(t, err.Error(), "SECRET")
		if strings.Contains(c.with, `"SECRET`) {
			require.Contains(t, checked[0].Detail(), "SECRET")
		}
	}
}

func TestCheckFindsEveryFault(t *testing.T) {
	_, shape := binders[[]line](t)
	require.Len(t, shape.Check("", []byte(`[{"sku":1},{"sku":"a","count":-1}]`)), 3)
}

type selfDecoding struct{ text string }

func (s *selfDecoding) UnmarshalEvent(contentType string, payload []byte) error {
	if s.text = string(payload); contentType != "text/plain" {
		return errors.New("cannot read " + s.text)
	}
	return nil
}

func TestTypesThatDecodeThemselves(t *testing.T) {
	binder, err := bind.For(reflect.TypeFor[*selfDecoding]())
	require.NoError(t, err)
	var got *selfDecoding
	require.NoError(t, binder.Bind("text/plain", []byte("hello"), &got))
	require.Equal(t, "hello", got.text)
	err = binder.Bind("", []byte("SECRET"), &got)
	require.NotContains(t, err.Error(), "SECRET")
	require.EqualError(t, errors.Unwrap(err), "cannot read SECRET")

	type host struct{ Addr netip.Addr }
	binder, _ = binders[host](t)
	require.NoError(t, binder.Bind("", []byte(`{"Addr":"::1"}`), new(host)))
	require.ErrorContains(t, binder.Bind("", []byte(`{"Addr":"x"}`), new(host)), `field "Addr"`)
}

// cents is whole units in JSON, by the methods of encoding/json/v2.
type cents int

func (c cents) MarshalJSONTo(e *jsontext.Encoder) error {
	return e.WriteToken(jsontext.Int(int64(c / 100)))
}

func (c *cents) UnmarshalJSONFrom(d *jsontext.Decoder) error {
	raw, err := d.ReadValue()
	if err != nil {
		return err
	}
	if _, err := fmt.Sscan(string(raw)+"00", c); err != nil {
		return fmt.Errorf("%s is no price", raw)
	}
	return nil
}

func TestAFieldIsReadByItsUnmarshalJSONFrom(t *testing.T) {
	type priced struct{ Price cents }
	binder, _ := binders[priced](t)
	var got priced
	require.NoError(t, binder.Bind("", encode(t, priced{300}), &got))
	require.Equal(t, priced{300}, got)
	require.EqualError(t, binder.Bind("", []byte(`{"Price":"SECRET"}`), &got),
		`field "Price": expected a value that the field's type accepts, got a string that it refuses`)
}

func TestTheEmbedOptionPromotesFields(t *testing.T) {
	type sold struct {
		Line  line   `json:",embed"`
		Audit *audit `json:",embed" postrider:"optional"`
	}
	binder, shape := binders[sold](t)
	for _, want := range []sold{{line{"a", 1}, &audit{"ann", 2}}, {Line: line{"b", 2}}} {
		var got sold
		require.NoError(t, binder.Bind("", encode(t, want), &got))
		require.Equal(t, want, got)
		require.Empty(t, shape.Check("", encode(t, want)))
	}
}

func TestEveryLibrarysUUIDIsChecked(t *testing.T) {
	type google struct {
		OwnerID googleuuid.UUID `json:"owner_id"`
	}
	binder, _ := binders[google](t)
	require.Equal(t, "uuid", binder.Shape().Fields[0].Type)
	require.ErrorContains(t, binder.Bind("", []byte(`{"owner_id":"`+uuid.Nil().String()+`"}`), new(google)), "expected a real id")
}

func TestUnusableTypesAreRefused(t *testing.T) {
	for want, dto := range map[string]any{
		"field C: JSON has no form of chan int": struct{ C chan int }{},
		`the postrider tag has "optinal"`: struct {
			A int `postrider:"optinal"`
		}{},
		"apply to strings and integers": struct {
			A bool `postrider:"id"`
		}{},
		"embed is only for a struct": struct {
			Rest map[string]any `json:",embed"`
		}{},
		"no format option": struct {
			Digest []byte `json:"digest,format:hex"`
		}{},
		"cannot have bool keys": map[bool]int{},
		`two fields are named "A"`: struct {
			A int
			B int `json:"A"`
		}{},
	} {
		_, err := bind.For(reflect.TypeOf(dto))
		require.ErrorContains(t, err, want)
	}
}

// FuzzBind wants Bind and Check to agree, and Bind to accept only valid JSON and leave it untouched.
func FuzzBind(f *testing.F) {
	binder, shape := binders[order](f)
	f.Add(encode(f, goodOrder))
	f.Add([]byte(`{"stock":{"":{}},"big":"","extra":[{"a":`))
	f.Fuzz(func(t *testing.T, payload []byte) {
		original := string(payload)
		err, checked := binder.Bind("", payload, new(order)), shape.Check("", payload)
		require.Equal(t, original, string(payload))
		if err != nil {
			require.NotEmpty(t, checked)
			require.EqualError(t, checked[0], err.Error())
			return
		}
		require.Empty(t, checked)
		require.True(t, json.Valid(payload))
	})
}

func BenchmarkBind(b *testing.B) {
	type opened struct {
		TicketID  string    `json:"ticket_id"`
		Requester string    `json:"requester"`
		Subject   string    `json:"subject"`
		Priority  string    `json:"priority" postrider:"oneof=low|normal|high"`
		Count     int       `json:"count"`
		At        time.Time `json:"at"`
	}
	payload := encode(b, opened{"123456", "ann@example.com", strings.Repeat("x", 120), "high", 42, goodOrder.At})
	binder, _ := binders[opened](b)
	for name, decode := range map[string]func(any) error{
		"bind":          func(v any) error { return binder.Bind("application/json", payload, v) },
		"encoding-json": func(v any) error { return json.Unmarshal(payload, v) },
	} {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				if err := decode(new(opened)); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
