package broker

import "errors"

// NotEmpty is the check for [Subscription] where any other name can be a topic.
func NotEmpty(topic string) error {
	if topic == "" {
		return errors.New("a topic is empty")
	}
	return nil
}
