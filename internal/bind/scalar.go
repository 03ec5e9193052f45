package bind

import (
	"bytes"
	"encoding"
	"encoding/base64"
	"encoding/json"
	"encoding/json/jsontext"
	jsonv2 "encoding/json/v2"
	"reflect"
	"slices"
	"strconv"
	"time"
	"uuid"

	"github.com/postrider/postrider/outbox"
)

var kindNames = map[jsontext.Kind]string{
	'n': "null", 't': "a boolean", 'f': "a boolean", '"': "a string", '0': "a number", '[': "an array", '{': "an object",
}

// scalar checks and stores a value that the walk does not enter.
func (w *walker) scalar(s *Shape, raw jsontext.Value, v reflect.Value) {
	if raw == nil {
		return
	}
	value := raw
	if s.Quoted {
		if value = unquote(raw); raw.Kind() != '"' || !value.IsValid() || len(bytes.TrimSpace(value)) != len(value) {
			w.fail(s.want(), kindNames[raw.Kind()], raw, nil)
			return
		}
	}
	if kind := value.Kind(); s.kind.token != 0 && byte(kind) != s.kind.token && (kind != 'f' || s.kind.token != 't') {
		w.fail(s.want(), kindNames[kind], raw, nil)
		return
	}
	text := unquote(value)
	if got, cause := s.store(value, text, v); got != "" {
		w.fail(s.want(), got, raw, cause)
		return
	}
	switch {
	case !s.ID && s.OneOf == nil, s.Optional && s.isZero(value, text):
	case s.ID && outbox.IsPlaceholderID(string(text)):
		w.fail("a real id (or a field tagged optional or notid)", "a placeholder id", raw, nil)
	case s.OneOf != nil && !slices.Contains(s.OneOf, string(text)):
		w.fail(s.want(), "a value outside that set", raw, nil)
	}
}

// isZero reports whether the value is how Go encodes a field that was never
// set. The string "0" is not: somebody formatted an id too early.
func (s *Shape) isZero(value jsontext.Value, text []byte) bool {
	return outbox.IsPlaceholderID(string(text)) && string(value) != `"0"`
}

// store converts a value of the right JSON kind, or says what came instead.
func (s *Shape) store(value jsontext.Value, text []byte, v reflect.Value) (got string, cause error) {
	switch s.kind.class {
	case classString, classNumber:
		if v.IsValid() {
			v.SetString(string(text))
		}
	case classBool:
		if v.IsValid() {
			v.SetBool(text[0] == 't')
		}
	case classInt:
		n, err := strconv.ParseInt(string(text), 10, s.kind.bits)
		if err != nil {
			return badInteger(text), nil
		} else if v.IsValid() {
			v.SetInt(n)
		}
	case classUint:
		n, err := strconv.ParseUint(string(text), 10, s.kind.bits)
		if err != nil {
			return badInteger(text), nil
		} else if v.IsValid() {
			v.SetUint(n)
		}
	case classFloat:
		f, err := strconv.ParseFloat(string(text), s.kind.bits)
		if err != nil {
			return "a number out of its range", nil
		} else if losesDigits(text, f, s.kind.bits) {
			return "an integer that loses precision in it", nil
		} else if v.IsValid() {
			v.SetFloat(f)
		}
	case classBytes:
		decoded, err := base64.StdEncoding.AppendDecode([]byte{}, text)
		if err != nil {
			return "a string in another format", nil
		} else if v.IsValid() {
			v.SetBytes(decoded)
		}
	case classTime, classUUID, classText:
		if target := s.textTarget(v); target != nil {
			if err := target.UnmarshalText(text); err != nil {
				return "a string in another format", err
			}
		}
	case classCustom:
		if v.IsValid() {
			if err := unmarshal(value, v.Addr().Interface()); err != nil {
				return kindNames[value.Kind()] + " that it refuses", err
			}
		}
	}
	return "", nil
}

// unmarshal calls the method that encoding/json would, and directly where it may.
func unmarshal(value jsontext.Value, into any) error {
	if _, ok := into.(jsonv2.UnmarshalerFrom); ok {
		return json.Unmarshal(value, into)
	}
	return into.(json.Unmarshaler).UnmarshalJSON(value)
}

func (s *Shape) textTarget(v reflect.Value) encoding.TextUnmarshaler {
	switch {
	case v.IsValid():
		return v.Addr().Interface().(encoding.TextUnmarshaler)
	case s.kind.class == classTime:
		return new(time.Time)
	case s.kind.class == classUUID:
		return new(uuid.UUID)
	}
	return nil
}

func badInteger(text []byte) string {
	if bytes.ContainsAny(text, ".eE") {
		return "a number with a fraction or an exponent"
	}
	return "an integer out of its range"
}

// losesDigits reports whether text is an integer that f does not give back,
// either exactly or in the shortest form, which is how a float is encoded.
func losesDigits(text []byte, f float64, bits int) bool {
	return len(text) > 7 && !bytes.ContainsAny(text, ".eE") &&
		strconv.FormatFloat(f, 'f', 0, bits) != string(text) && strconv.FormatFloat(f, 'f', -1, bits) != string(text)
}

// unquote returns the content of a valid JSON string, and any other value as it is.
func unquote(raw []byte) []byte {
	switch {
	case raw[0] != '"':
		return raw
	case bytes.IndexByte(raw, '\\') < 0:
		return raw[1 : len(raw)-1]
	}
	text, _ := jsontext.AppendUnquote(nil, raw)
	return text
}
