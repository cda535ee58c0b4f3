# The minimum permissions to launch, watch, stop and remove runs in a namespace.
# The pods themselves need no access to the API.
#
#   kubectl apply -n NAMESPACE -f k8s/rbac.yaml
#   kubectl create rolebinding NAME -n NAMESPACE --role runner-submitter --user USER
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: runner-submitter
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, get, delete]
  # The Job owns these, so they are deleted with it.
  - apiGroups: [""]
    resources: [secrets, services]
    verbs: [create]
  # To report why a run is pending or has failed.
  - apiGroups: [""]
    resources: [pods, events]
    verbs: [list]
