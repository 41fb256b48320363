{{- /*
A name for all of the proxy's pods, by which they find each other. A new pod learns from its peers
before it is ready, and a stopping one still hands over, so the name has those too. The port's name
and the component are its own, so that no monitor that selects Services scrapes a pod twice.
*/ -}}
apiVersion: v1
kind: Service
metadata: {{- include "baton.metadata" (list . "peers") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "baton.selector" (list . "proxy") | nindent 4 }}
  ports:
    - {name: peers, port: 9000, targetPort: admin}
