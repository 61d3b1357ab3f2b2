# All the rights that rackbook needs. They apply to one namespace.
# To give them to a person instead of the service account, change the subject at the end.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: rackbook
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: rackbook
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, get, list, delete]
  - apiGroups: [""]
    resources: [configmaps, services]
    verbs: [create, get, list, patch, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, delete]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: rackbook
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: rackbook
subjects:
  - kind: ServiceAccount
    name: rackbook
