apiVersion: v2
name: baton
description: Serve a language model from split prefill and decode pools of vLLM engines
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"
