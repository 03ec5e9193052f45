package cli

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

const (
	configFlag        = "config"
	variablePrefix    = "POSTRIDER_"
	serviceAnnotation = "service"
)

// Service marks a long-running command, whose settings may leave out the
// command's name. Other commands must not pick up a filter meant for a service.
func Service(cmd *cobra.Command) *cobra.Command {
	cmd.Annotations = map[string]string{serviceAnnotation: "true"}
	return cmd
}

// keys returns the names of a flag that cmd declares, the most specific first.
func keys(cmd *cobra.Command, flag *pflag.Flag) []string {
	key := strings.Join(append(strings.Fields(cmd.CommandPath())[1:], flag.Name), ".")
	if cmd.Annotations[serviceAnnotation] != "" {
		return []string{key, flag.Name}
	}
	return []string{key}
}

func variable(key string) string {
	return variablePrefix + strings.ToUpper(strings.NewReplacer(".", "_", "-", "_").Replace(key))
}

// LoadSettings gives each flag of cmd that is not on the command line its value
// from a variable or else the file. It returns the variables that have our
// prefix but are no setting. [Run] calls it; so must a completion function.
func LoadSettings(cmd *cobra.Command) (strays []string, err error) {
	path, _ := cmd.Root().PersistentFlags().GetString(configFlag)
	path = cmp.Or(path, os.Getenv(variable(configFlag)))
	file, err := readFile(path)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	cmd.InheritedFlags() // adds them to Flags, if cmd is not the one being run
	var problems []error
	var known []string
	walk(cmd.Root(), func(owner *cobra.Command) {
		owner.LocalFlags().VisitAll(func(flag *pflag.Flag) {
			if flag.Annotations[cobra.FlagSetByCobraAnnotation] != nil {
				return
			}
			known = append(known, keys(owner, flag)...)
			if cmd.Flags().Lookup(flag.Name) == flag {
				problems = append(problems, load(flag, keys(owner, flag), file, path))
			}
		})
	})
	for _, key := range slices.Sorted(maps.Keys(file)) {
		isSection := slices.ContainsFunc(known, func(k string) bool { return strings.HasPrefix(k, key+".") })
		if key == configFlag || !slices.Contains(known, key) && (!isSection || file[key] != nil) {
			problems = append(problems, fmt.Errorf("%s: unknown key %q%s", path, key, suggest(key, known)))
		}
	}
	for _, entry := range os.Environ() {
		name, _, _ := strings.Cut(entry, "=")
		if strings.HasPrefix(name, variablePrefix) && !strings.HasPrefix(name, variablePrefix+"TEST_") &&
			!slices.ContainsFunc(known, func(key string) bool { return variable(key) == name }) {
			strays = append(strays, name)
		}
	}
	return strays, errors.Join(problems...)
}

// suggest names the places where a misplaced key would be understood.
func suggest(key string, known []string) string {
	leaf := func(key string) string { return key[strings.LastIndex(key, ".")+1:] }
	matches := slices.DeleteFunc(slices.Clone(known), func(k string) bool { return k == key || leaf(k) != leaf(key) })
	if len(matches) == 0 {
		return ""
	}
	return "; did you mean " + strings.Join(slices.Compact(slices.Sorted(slices.Values(matches))), " or ") + "?"
}

func load(flag *pflag.Flag, keys []string, file map[string]any, path string) error {
	origin, value := "--"+flag.Name, any(nil)
	_, isList := flag.Value.(pflag.SliceValue)
	for _, key := range slices.Backward(keys) {
		written, present := file[key]
		if present && written == nil && isList {
			written = []any{}
		}
		if written != nil && !flag.Changed {
			origin, value = path+": "+key, written
		}
	}
	for _, key := range slices.Backward(keys) {
		if text := strings.TrimSpace(os.Getenv(variable(key))); text != "" && !flag.Changed {
			origin, value = variable(key), text
		}
	}
	if value != nil {
		if err := set(flag, value); err != nil {
			return fmt.Errorf("%s: %w", origin, err)
		}
		flag.Changed = true
	}
	if flag.Value.Type() == "duration" && strings.HasPrefix(flag.Value.String(), "-") {
		return fmt.Errorf("%s: %s is negative", origin, flag.Value)
	}
	return nil
}

// set passes a value through the flag's own parser, so that a flag, a variable
// and a file accept and refuse the same things.
func set(flag *pflag.Flag, value any) error {
	kind := flag.Value.Type()
	list, isList := flag.Value.(pflag.SliceValue)
	text, isText := value.(string)
	switch {
	case kind == structuredType && !isText:
		encoded, err := json.Marshal(value)
		if err != nil {
			return err
		}
		text = string(encoded)
	case isList && (!isText || strings.HasPrefix(text, "[")):
		var items []string
		if err := decode(value, &items); err != nil {
			return err
		}
		return list.Replace(items)
	case !isText:
		switch value := value.(type) {
		case float64:
			text = strconv.FormatFloat(value, 'f', -1, 64)
		case time.Time:
			text = value.Format(time.RFC3339Nano)
		case []any:
			return errors.New("it takes one value, not a list")
		default:
			text = fmt.Sprint(value)
		}
		if _, isTime := value.(time.Time); kind == "string" && !isTime {
			return errors.New("it takes text, so put the value in quotes") // YAML has already read 007 as 7
		}
	}
	return flag.Value.Set(text)
}

// flagError is a flag's error without pflag's echo of the value, which may be secret.
func flagError(_ *cobra.Command, err error) error {
	if bad, ok := errors.AsType[*pflag.InvalidValueError](err); ok {
		return fmt.Errorf("--%s: %w", bad.GetFlag().Name, bad.Unwrap())
	}
	return err
}
