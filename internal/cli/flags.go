package cli

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/go-viper/mapstructure/v2"
	"github.com/spf13/pflag"
	"go.yaml.in/yaml/v4"

	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/connect"
)

// Database is the settings that name a store.
type Database struct{ URL, Schema string }

// AddFlags declares --db and --schema.
func (d *Database) AddFlags(flags *pflag.FlagSet) {
	flags.StringVar(&d.URL, "db", "", "database `URL`: postgres://… or sqlite:PATH")
	flags.StringVar(&d.Schema, "schema", "postrider", "`name` of the schema that holds the tables")
}

// Open opens the store, without connecting or migrating. The caller closes it.
func (d *Database) Open() (*outbox.Store, error) { return d.OpenWith(outbox.Config{}) }

// OpenWith is Open with further settings.
func (d *Database) OpenWith(config outbox.Config) (*outbox.Store, error) {
	if d.URL == "" {
		return nil, Usagef("no database: give --db or set %s", variable("db"))
	}
	config.Schema = d.Schema
	store, err := connect.Open(d.URL, config)
	return store, WithStatus(ExitUsage, err)
}

// addChoice declares a flag that takes one of a few words. The first is the default.
func addChoice(flags *pflag.FlagSet, target *string, name, usage string, words ...string) {
	*target = words[0]
	flags.Var(choice{target, words}, name, usage+": "+strings.Join(words, ", "))
}

type choice struct {
	target *string
	words  []string
}

func (c choice) Type() string   { return "word" }
func (c choice) String() string { return *c.target }

func (c choice) Set(word string) error {
	if !slices.Contains(c.words, strings.ToLower(word)) {
		return fmt.Errorf("%q is not one of %s", word, strings.Join(c.words, ", "))
	}
	*c.target = strings.ToLower(word)
	return nil
}

const structuredType = "yaml"

// List declares a flag that holds a list of structs with `json:"some-name"`
// tags: nested in a file, and YAML or JSON text in a flag or a variable.
func List[T any](flags *pflag.FlagSet, target *[]T, name, usage string) {
	flags.Var(structured[T]{target}, name, usage)
}

type structured[T any] struct{ target *[]T }

func (structured[T]) Type() string   { return structuredType }
func (structured[T]) String() string { return "" }

func (s structured[T]) Set(text string) error {
	var items []T
	err := decode(text, &items)
	*s.target = append(*s.target, items...)
	return err
}

// decode fills target from a file's value or from YAML text. It refuses unknown
// keys and values of another type.
func decode(value, target any) error {
	if text, ok := value.(string); ok {
		value = nil
		if err := yaml.Unmarshal([]byte(text), &value); err != nil {
			return err
		}
	}
	if _, ok := value.([]any); !ok {
		return errors.New("it takes a list")
	}
	decoder, err := mapstructure.NewDecoder(&mapstructure.DecoderConfig{
		Result: target, TagName: "json", ErrorUnused: true,
		// A list whose entries are all gone or commented out is empty, not unset.
		DecodeNil: true, DecodeHook: func(from, _ reflect.Value) (any, error) {
			if from.Kind() == reflect.Slice && from.IsNil() {
				return []any{}, nil
			}
			return from.Interface(), nil
		},
		MatchName: func(key, field string) bool { return canonical(key) == field },
	})
	if err == nil {
		err = decoder.Decode(value)
	}
	if cause := errors.Unwrap(err); cause != nil {
		return cause // without the library's heading
	}
	return err
}
